"""Finds the compiled CPU kernels, registers them with XLA and chooses their instruction set."""

import ctypes
import functools
import importlib.metadata
import os
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from specjax.errors import OptionError
from specjax.machine import default_device, usable_cores
from specjax.ops.pointwise import Norm

INSTRUCTION_SETS = ("avx512vnni", "avx512", "avx2", "neon", "portable")

_LIBRARY = "libspecjax_kernels.so"
_HANDLERS = (
    "linear",
    "rms_norm",
    "experts",
    "attention",
    "move",
    "delta_rule",
    "take_rows",
    "sparse",
    "copy_row",
)
_FORMATS = ("float32", "bfloat16", "float16", "int8", "uint8")
"""The dtypes of panels, in the order of Format in kernels.h. Bytes without a sign hold int4."""
_CODES = ("uint4", "uint8", "e2m1", "e4m3")
"""The formats that follow those, of matrices that were published quantised."""


class KernelsUnavailableError(Exception):
    """The kernels were not built, or cannot be used with this jaxlib."""


def choose_backend(backend: str | None) -> str:
    """Resolves a user's choice to "jax" or to an instruction set that runs here."""
    backend = backend or os.environ.get("SPECJAX_BACKEND") or "auto"
    if backend == "auto":
        return _automatic_backend() if default_device().platform == "cpu" else "jax"
    if backend == "jax":
        return backend
    if backend not in ("native", *INSTRUCTION_SETS):
        raise OptionError(
            f"Unknown backend {backend!r}. Use auto, jax, native, or one of "
            f"{', '.join(INSTRUCTION_SETS)}."
        )
    try:
        usable = instruction_sets()
    except KernelsUnavailableError as error:
        raise OptionError(f"Backend {backend!r} cannot be used: {error}. Use 'jax'.") from error
    if backend != "native" and backend not in usable:
        raise OptionError(f"This processor cannot run {backend}. Use {' or '.join(usable)}.")
    return usable[0] if backend == "native" else backend


@functools.cache
def _automatic_backend() -> str:
    try:
        return instruction_sets()[0]
    except KernelsUnavailableError as error:
        warnings.warn(
            f"specjax is running on plain JAX, which is slower on a CPU: {error}. "
            "Install it again with a C++ compiler (GCC or Clang) to build its kernels.",
            stacklevel=2,
        )
        return "jax"


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, fastest first."""
    return [isa for isa in INSTRUCTION_SETS if panel_width(isa)]


def panel_width(isa: str) -> int:
    """How many outputs the kernels of an instruction set keep side by side."""
    return library().specjax_panel_width(isa.encode())


def format_code(dtype: DTypeLike, code: str | None = None) -> np.int32:
    """The kernels' number for a dtype, or for the code of a published format."""
    if code:
        return np.int32(len(_FORMATS) + _CODES.index(code))
    return np.int32(_FORMATS.index(jnp.dtype(dtype).name))


def operand(array: jax.Array | None, *shape: int) -> jax.Array:
    """A float32 operand, where an empty one stands for None.

    The kernels trust the shapes of their operands, so each is checked here, as its call is traced.
    """
    if array is not None and array.shape != shape:
        raise ValueError(f"A kernel expected an operand of shape {shape}, not {array.shape}.")
    return jnp.zeros(0, jnp.float32) if array is None else array.astype(jnp.float32)


def rms_operands(norm: Norm | None) -> tuple[jax.Array | None, np.float32]:
    """The scale and epsilon of a norm, where the kernels have only the plain RMSNorm."""
    if norm is None:
        return None, np.float32(0)
    if norm.kind != "rms" or norm.bias is not None:
        raise ValueError("The kernels take only an RMSNorm without a bias here.")
    return norm.scale, np.float32(norm.epsilon)


@functools.cache
def library() -> ctypes.CDLL:
    """The kernels' library, registered with XLA."""
    # This also starts the backend. A handler that is registered earlier and then refused takes the
    # whole backend down with it, where now it only raises.
    if (platform := default_device().platform) != "cpu":
        raise KernelsUnavailableError(f"JAX's default device is a {platform}")
    try:
        kernels = ctypes.CDLL(str(_library_path()))
        if kernels.specjax_ffi_version() > _jaxlib_ffi_version():
            raise KernelsUnavailableError("the kernels were built for a newer jaxlib")
        for name in (f"specjax_{handler}" for handler in _HANDLERS):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(kernels[name]), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        raise KernelsUnavailableError(f"the kernels did not load ({error})") from error
    kernels.specjax_set_threads(usable_cores())
    return kernels


def _library_path() -> Path:
    # An editable install keeps the library in the environment, away from the sources.
    installs = importlib.metadata.distributions(name="specjax")
    folders = [Path(__file__).parent, *(Path(str(d.locate_file("specjax/ops"))) for d in installs)]
    for folder in folders:
        if (folder / _LIBRARY).is_file():
            return folder / _LIBRARY
    raise KernelsUnavailableError("the kernels were not built")


def _jaxlib_ffi_version() -> int:
    """As `specjax_ffi_version` gives it: 1000 times the major version, plus the minor."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    version = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(version["MAJOR"]) * 1000 + int(version["MINOR"])
