"""The tensors of a checkpoint's safetensors files."""

import collections
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.errors import ModelError
from specjax.files import read_json

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Tensor(Protocol):
    """A tensor whose values are not in memory yet."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    @property
    def read(self) -> Callable[[], np.ndarray]: ...


class Stored(NamedTuple):
    """One tensor in one file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def read(self) -> np.ndarray:
        """A view of the file, to copy. Only this tensor is mapped, or all would stay resident."""
        if self.dtype in DTYPES and self.shape:
            dtype = jnp.dtype(DTYPES[self.dtype])
            with suppress(OSError, ValueError):  # then the library reads it, or says what is wrong
                return np.asarray(np.memmap(self.path, dtype, "r", self.offset, self.shape))
        with _open(self.path) as file:
            return file.get_tensor(self.name)

    def sample(self) -> bytes:
        """A vector, or three rows of a matrix."""
        if len(self.shape) < 2 or not math.prod(self.shape):
            return self.read().tobytes()
        with _open(self.path) as file:
            view, last = file.get_slice(self.name), self.shape[0] - 1
            return b"".join(view[row : row + 1].tobytes() for row in (0, last // 2, last))


def weight_files(folder: Path) -> list[str]:
    """The names of a checkpoint's files of weights, whether or not they are there."""
    path = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not path.exists():
        return ["model.safetensors"]
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise ModelError(f"{path} has no valid weight_map. Download or copy it again.")
    return sorted(set(shards.values()))


def has_weights(folder: Path) -> bool:
    return any(folder.glob("model.safetensors*"))


def list_tensors(paths: Sequence[Path]) -> list[Stored]:
    """Reads the files' headers, which also shows whether the files are whole."""
    tensors = []
    for path in paths:
        with _open(path) as file:
            offsets = _offsets(path)
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                shape = tuple(view.get_shape())
                tensors.append(Stored(path, name, shape, view.get_dtype(), offsets[name]))
    return tensors


def _offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts, in a file that the library has checked. It only gives copies."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def main_dtype(tensors: Sequence[Tensor]) -> str:
    """The dtype of most of the weights."""
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += math.prod(tensor.shape)
    return DTYPES[sizes.most_common(1)[0][0]]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise ModelError(
            f"{path} is missing. specjax reads weights in the safetensors format only: "
            "fetch the file, or save the model again with transformers' save_pretrained."
        )
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is truncated or damaged ({error}). Delete {path.resolve()} and fetch it again."
        ) from error
