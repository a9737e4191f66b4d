"""The tensors of a checkpoint's safetensors files."""

import collections
import json
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.errors import ModelError
from specjax.files import read_json
from specjax.machine import is_out_of_memory

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_QUANTIZED = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "I8": "int8", "U8": "uint8"}
_MAPPED = DTYPES | _QUANTIZED | {"I32": "int32"}

_LONGEST_NAME = 255  # bytes, on the usual file systems
_LARGEST_TENSOR = 2**40
"""No file holds so many elements. Only a tensor with a side of 0 can claim such other sides."""


class Stored(NamedTuple):
    """One tensor in one file. Its values are not in memory until it is read."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def read(self) -> np.ndarray:
        """A view of the file, to copy. Only this tensor is mapped, or all would stay resident."""
        if self.dtype in _MAPPED and self.shape:
            dtype = jnp.dtype(_MAPPED[self.dtype])
            with suppress(OSError, ValueError):  # then the library reads it, or says what is wrong
                return np.asarray(np.memmap(self.path, dtype, "r", self.offset, self.shape))
        with _open(self.path) as file:
            return file.get_tensor(self.name)

    def sample(self) -> bytes:
        """For fingerprints: the bytes of a vector, or of a matrix's first, middle and last rows."""
        values = self.read()
        if values.ndim < 2 or not values.size:
            return values.tobytes()
        return values[[0, (len(values) - 1) // 2, -1]].tobytes()


class Merged(NamedTuple):
    """A tensor with an adapter's update. It is computed, in float32, when it is read."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


Tensor = Stored | Merged


def weight_files(folder: Path) -> list[str]:
    """The names of a checkpoint's files of weights, whether or not they are there."""
    path = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not path.exists():
        return ["model.safetensors"]
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
        raise ModelError(f"{path} has no valid weight_map. Download or copy it again.")
    return sorted(set(shards.values()))


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME


def list_tensors(path: Path) -> list[Stored]:
    """The tensors of one file, from its header.

    The library checks that the file is whole, but does not tell where each tensor starts.
    """
    with _open(path), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    tensors = [
        Stored(path, name, tuple(entry["shape"]), entry["dtype"], start + entry["data_offsets"][0])
        for name, entry in sorted(header.items())
        if name != "__metadata__"
    ]
    for tensor in tensors:
        if math.prod(filter(None, tensor.shape)) > _LARGEST_TENSOR:
            raise _damaged(path, f"{tensor.name:.80} has the shape {tensor.shape!s:.80}")
    return tensors


def main_dtype(tensors: Collection[Tensor]) -> str:
    """The dtype of most of the weights."""
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += math.prod(tensor.shape)
    return DTYPES[sizes.most_common(1)[0][0]]


@contextmanager
def _open(path: Path) -> Iterator[safe_open]:
    if not path.is_file():
        raise ModelError(
            f"{path} is missing. specjax reads weights in the safetensors format only: "
            "fetch the file, or save the model again with transformers' save_pretrained."
        )
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        if is_out_of_memory(error):  # the library maps the whole file, which `ulimit -v` counts
            raise MemoryError(f"{path} cannot be mapped") from error
        raise _damaged(path, f"{error!s:.200}") from error


def _damaged(path: Path, reason: str) -> ModelError:
    return ModelError(
        f"{path} is truncated or damaged ({reason}). Delete {path.resolve()} and fetch it again."
    )
