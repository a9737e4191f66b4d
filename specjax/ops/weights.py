"""The formats of a weight matrix, each of logical shape [outputs, inputs]."""

import ctypes
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from specjax.ops import native

_INT8_GROUP = 64  # kGroup in kernels.h
_ALIGNMENT = 64  # What XLA needs to adopt a buffer without copying it.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """int8 values, and one scale for each output."""

    values: Array
    scales: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A matrix in the panels of one instruction set's kernels. Only int8 has scales."""

    panels: Array
    scales: Array | None
    shape: tuple[int, int] = field(metadata={"static": True})
    isa: str = field(metadata={"static": True})


Weight = Array | Quantized | Packed


def prepare(matrix: np.ndarray, backend: str, *, int8: bool = False) -> Weight:
    """Puts a matrix on the device, in the format that a backend multiplies by."""
    if backend != "jax":
        return _pack(np.ascontiguousarray(matrix), backend, int8)
    if int8:
        return _quantize(matrix)
    return jnp.asarray(matrix.astype(held_as(matrix.dtype, backend), copy=False))


def held_as(dtype: DTypeLike, backend: str) -> np.dtype:
    """XLA's CPU backend would widen float16 weights for each product, so they are held wide."""
    slow = jnp.dtype(dtype) == jnp.float16 and backend == "jax" and jax.default_backend() == "cpu"
    return jnp.dtype(jnp.float32 if slow else dtype)


@jax.jit
def _quantize(matrix: Array) -> Quantized:
    wide = matrix.astype(jnp.float32)
    # A NaN must spoil its scale, and not every backend's maximum passes one on.
    scales = jnp.where(jnp.isnan(wide), jnp.inf, jnp.abs(wide)).max(-1, keepdims=True) / 127
    values = jnp.round(wide / jnp.where(scales > 0, scales, 1))
    return Quantized(values.astype(jnp.int8), scales[:, 0])


def _pack(matrix: np.ndarray, isa: str, int8: bool) -> Packed:
    outputs, inputs = matrix.shape
    width = native.panel_width(isa)
    depth = math.ceil(inputs / _INT8_GROUP) * _INT8_GROUP if int8 else inputs
    panels = _aligned((math.ceil(outputs / width), depth, width), np.int8 if int8 else matrix.dtype)
    scales = np.empty(outputs, np.float32) if int8 else None
    native.library().specjax_pack(
        isa.encode(),
        ctypes.c_void_p(matrix.ctypes.data),
        int(native.format_code(matrix.dtype)),
        int(native.format_code(panels.dtype)),
        ctypes.c_void_p(panels.ctypes.data),
        ctypes.c_void_p(None if scales is None else scales.ctypes.data),
        ctypes.c_int64(outputs),
        ctypes.c_int64(inputs),
    )
    on_device, its_scales = jax.device_put((panels, scales), may_alias=True)
    return Packed(on_device, its_scales, (outputs, inputs), isa)


def _aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
