"""The formats of a weight matrix, each of logical shape [outputs, inputs]."""

import ctypes
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from specjax.machine import default_device
from specjax.ops import native
from specjax.ops.peaks import peak

_INT8_GROUP = 64  # kGroup in kernels.h
_ALIGNMENT = 64  # What XLA needs to adopt a buffer without copying it.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """int8 values, and one scale for each output."""

    values: Array
    scales: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A matrix in the panels of one instruction set's kernels. Only int8 has scales."""

    panels: Array
    scales: Array | None
    shape: tuple[int, int] = field(metadata={"static": True})
    isa: str = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SomeInputs:
    """Inside `jax.shard_map`: this device's columns of a matrix. The products are summed."""

    part: Array | Quantized


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SomeOutputs:
    """Or its rows, which together may be more than the matrix has. The products are gathered."""

    part: Array | Quantized
    outputs: int = field(metadata={"static": True})


Weight = Array | Quantized | Packed


class Arena:
    """Hands out pieces of large arrays. NumPy asks the system for huge pages only for those, and
    small pages slow every pass over the weights."""

    def __init__(self, block_bytes: int = 2**28) -> None:
        self._block_bytes, self._rest = block_bytes, np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size + _ALIGNMENT > len(self._rest):
            self._rest = np.empty(max(size + _ALIGNMENT, self._block_bytes), np.uint8)
        start = -self._rest.ctypes.data % _ALIGNMENT
        piece, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return piece.view(dtype).reshape(shape)


def prepare(
    rows: np.ndarray | list[np.ndarray],
    backend: str,
    *,
    int8: bool = False,
    arena: Arena | None = None,
) -> Weight:
    """Copies a matrix, or blocks of its rows with one dtype, into a backend's format."""
    blocks = rows if isinstance(rows, list) else [rows]
    if backend != "jax":
        return _pack(blocks, backend, int8, arena or Arena(0))
    matrix = np.concatenate(blocks)
    if int8:
        return quantize(matrix)
    return jnp.asarray(matrix.astype(held_as(matrix.dtype, backend, default_device()), copy=False))


def held_as(dtype: DTypeLike, backend: str, device: Any) -> np.dtype:
    """XLA's CPU backend would widen float16 weights for each product, so they are held wide."""
    slow = jnp.dtype(dtype) == jnp.float16 and backend == "jax" and device.platform == "cpu"
    return jnp.dtype(jnp.float32 if slow else dtype)


@jax.jit
def quantize(matrix: Array) -> Quantized:
    wide = matrix.astype(jnp.float32)
    scales = peak(jnp.abs(wide))[..., None] / 127
    values = jnp.round(wide / jnp.where(scales > 0, scales, 1))
    return Quantized(values.astype(jnp.int8), scales[:, 0])


def _pack(blocks: list[np.ndarray], isa: str, int8: bool, arena: Arena) -> Packed:
    blocks = [np.require(block, requirements=["C", "A"]) for block in blocks]
    rows = np.concatenate([b.ctypes.data + b.strides[0] * np.arange(len(b)) for b in blocks])
    outputs, inputs, dtype = len(rows), blocks[0].shape[1], blocks[0].dtype
    width = native.panel_width(isa)
    depth = math.ceil(inputs / _INT8_GROUP) * _INT8_GROUP if int8 else inputs
    panels = arena.empty((math.ceil(outputs / width), depth, width), np.int8 if int8 else dtype)
    scales = np.empty(outputs, np.float32) if int8 else None
    native.library().specjax_pack(
        isa.encode(),
        ctypes.c_void_p(rows.ctypes.data),
        int(native.format_code(dtype)),
        int(native.format_code(panels.dtype)),
        ctypes.c_void_p(panels.ctypes.data),
        ctypes.c_void_p(None if scales is None else scales.ctypes.data),
        ctypes.c_int64(outputs),
        ctypes.c_int64(inputs),
    )
    on_device, its_scales = jax.device_put((panels, scales), may_alias=True)
    return Packed(on_device, its_scales, (outputs, inputs), isa)
