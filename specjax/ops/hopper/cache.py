"""cuDNN's cache, whose rounds attend by the kernels here. Prompts are still cuDNN's."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from specjax.machine import Device
from specjax.ops import cudnn, flash, transformable
from specjax.ops.flash_decoding import MOST_QUERIES
from specjax.pytrees import register_distinct

_HEAD_SIZES = 64, 128
"""Smaller heads do not fill a tile's row, and larger ones do not fit in shared memory."""
OLDEST_JAX = 0, 11, 2
"""JAX 0.10 cannot compile the kernels, and none between was tried."""


def why_unsuited(device: Device, size: int, dtype: str, cap: float | None) -> str | None:
    """Why the kernels cannot serve a model with such heads on a device, if they cannot."""
    if reason := cudnn.why_unsuited(device, size, dtype, cap):
        return reason
    if device.compute_capability != "9.0":
        return "it needs an H100 or H200"
    return "it needs JAX 0.11.2 or later" if jax.__version_info__ < OLDEST_JAX else None


@register_distinct
@dataclass(frozen=True)
class HopperCache(cudnn.CudnnCache):
    def kernel(self, scale: float, queries: Array, *others: PyTree) -> Array:
        _, tokens, _, size = queries.shape
        if tokens > MOST_QUERIES or size not in _HEAD_SIZES or queries.dtype.itemsize != 2:
            return super().kernel(scale, queries, *others)
        return _attend(scale, queries, *others)


@jax.jit(static_argnums=0)
def _attend(scale: float, *arrays: Array | None) -> Array:
    from specjax.ops.hopper import attention

    ways = (functools.partial(way, scale) for way in (attention.attend, _by_definition))
    return transformable.call(*ways, *arrays, alone=True)


def _by_definition(scale: float, *arrays: Array) -> Array:
    attended = flash.by_jax("xla", scale, *arrays)
    return attended.reshape(*attended.shape[:2], -1).astype(jnp.float32)
