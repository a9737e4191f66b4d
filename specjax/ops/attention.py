"""Chooses the format of a layer's cache, which in turn decides how attention runs."""

from specjax.ops.caches import CacheShape, KeyValues, LayerCache, Pieces
from specjax.ops.cudnn import CudnnCache
from specjax.ops.paged import Pages
from specjax.ops.panels import Panels


def empty_cache(shape: CacheShape, kernel: str, platform: str = "cpu") -> LayerCache:
    """An empty cache for a `kernel`, which is "jax", "cudnn", "pallas" or an instruction set.

    A model that has been moved off its GPU leaves cuDNN behind.
    """
    if kernel == "pallas":
        return Pages.empty(shape)
    if kernel not in ("jax", "cudnn"):
        return Panels.empty(shape, kernel)
    if platform == "gpu":
        return (CudnnCache if kernel == "cudnn" else Pieces).empty(shape)
    # XLA's CPU backend would widen a whole 16-bit cache for each write, and narrow it again.
    return KeyValues.empty(shape._replace(dtype="float32") if platform == "cpu" else shape)
