"""cuDNN's cache, whose rounds attend by specjax's own kernel on an H100 or H200.

For a round's masked block, cuDNN needs several kernels and takes three times as long as for a lone
token. It keeps the prompts and the large batches.
"""

import functools
from dataclasses import dataclass

import jax
from jaxtyping import Array, PyTree

from specjax.machine import Device
from specjax.ops import cudnn, flash, transformable
from specjax.ops.flash_decoding import MOST_QUERIES
from specjax.pytrees import register_distinct

OLDEST_JAX = 0, 11, 2
"""JAX 0.10 cannot compile the kernel, and none between was tried."""
_HEAD_SIZES = 64, 128
"""A head must fill whole rows of a tile, and at 256 its sums would take all of the registers."""


def why_unsuited(device: Device, size: int, dtype: str, cap: float | None) -> str | None:
    """Why the kernel cannot serve such heads on a device, if it cannot."""
    if reason := cudnn.why_unsuited(device, size, dtype, cap):
        return reason
    if device.compute_capability != "9.0":
        return "it needs an H100 or H200"
    if size not in _HEAD_SIZES:
        return f"it takes heads of 64 or 128 features, not {size}"
    return "it needs JAX 0.11.2 or later" if jax.__version_info__ < OLDEST_JAX else None


@register_distinct
@dataclass(frozen=True)
class HopperCache(cudnn.CudnnCache):
    def kernel(self, scale: float, queries: Array, keys: Array, *others: PyTree) -> Array:
        from specjax.ops.hopper_kernel import count_splits  # Pallas is slow to import

        _, tokens, _, size = queries.shape
        suits = tokens <= MOST_QUERIES and size in _HEAD_SIZES and queries.dtype.itemsize == 2
        attend = _attend if suits and count_splits(queries, keys) else super().kernel
        return attend(scale, queries, keys, *others)


@jax.jit(static_argnums=0)
def _attend(scale: float, *arrays: PyTree) -> Array:
    """Under `jax.jit`, so that the kernel is traced once for all layers."""
    from specjax.ops.hopper_kernel import attend

    ways = functools.partial(attend, scale), functools.partial(flash.by_jax, "xla", scale)
    return transformable.call(*ways, *arrays, alone=True)
