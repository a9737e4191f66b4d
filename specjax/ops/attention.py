"""Chooses the format of a layer's cache, which in turn decides how attention runs."""

import jax.numpy as jnp

from specjax.ops.caches import CacheShape, KeyValues, LayerCache, Pieces
from specjax.ops.cudnn import CudnnCache
from specjax.ops.hopper import HopperCache
from specjax.ops.paged import Pages
from specjax.ops.panels import Panels
from specjax.ops.ring import Ring, ring_size

_ON_A_GPU = {"jax": Pieces.empty, "cudnn": CudnnCache.empty, "hopper": HopperCache.empty}


def empty_ring(shape: CacheShape, window: int, kernel: str, platform: str) -> LayerCache:
    """A cache that keeps only a sliding window and a block. The TPU's kernel keeps everything."""
    if kernel == "pallas":
        return empty_cache(shape, kernel, platform)
    size = min(shape.capacity, ring_size(window))
    inner = empty_cache(shape._replace(capacity=size), kernel, platform)
    return Ring(inner, jnp.zeros(shape.batch, jnp.int32), window, size < shape.capacity)


def empty_cache(shape: CacheShape, kernel: str, platform: str = "cpu") -> LayerCache:
    """An empty cache for a `kernel`, which is "jax", a fused one or an instruction set.

    A model that has been moved off its GPU leaves the GPU's kernels behind.
    """
    if kernel == "pallas":
        return Pages.empty(shape)
    if kernel not in _ON_A_GPU:
        return Panels.empty(shape, kernel)
    if platform == "gpu":
        return _ON_A_GPU[kernel](shape)
    # XLA's CPU backend would widen a whole 16-bit cache for each write, and narrow it again.
    return KeyValues.empty(shape._replace(dtype="float32") if platform == "cpu" else shape)
