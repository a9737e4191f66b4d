"""Causal attention against a cache that is indexed by position. Its format says how."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.ops import unrolled
from specjax.ops.caches import KeyValues, Pieces, Segments
from specjax.ops.cudnn import CudnnCache
from specjax.ops.heads import Heads, Mixed, Positions, attend, split, visible
from specjax.ops.paged import Pages
from specjax.ops.panels import Panels

LayerCache = KeyValues | Pieces | CudnnCache | Pages | Panels


def empty_cache(
    batch: int,
    heads: int,
    capacity: int,
    size: int,
    dtype: DTypeLike,
    kernel: str,
    platform: str = "cpu",
    shards: int = 1,
) -> LayerCache:
    """A cache for weights of the given dtype.

    `kernel` is "jax", "cudnn", "pallas" or an instruction set. A model that has been moved off its
    GPU leaves cuDNN behind.
    """
    shape = batch, heads, capacity, size
    if kernel == "pallas":
        return Pages.empty(*shape, dtype, shards)
    if kernel not in ("jax", "cudnn"):
        return Panels.empty(*shape, dtype, kernel)
    if platform == "gpu":
        return (CudnnCache if kernel == "cudnn" else Pieces).empty(*shape, dtype, shards)
    # XLA's CPU backend would widen a whole 16-bit cache for each write, and narrow it again.
    return KeyValues.empty(*shape, jnp.float32 if platform == "cpu" else dtype, shards)


def inner_layer(cache: LayerCache) -> LayerCache:
    """An empty cache for a layer other than the last, which keeps no record of NaN."""
    return replace(cache, first_bad=None) if isinstance(cache, CudnnCache | Pages) else cache


def attention(
    qkv: Float[Array, "batch tokens projections"], positions: Positions, cache: Any, heads: Heads
) -> tuple[Mixed, Any]:
    """Writes each token's key and value at its position, then attends to all up to that position.

    `qkv` holds the queries' heads, then the keys' and the values'.
    """
    if not isinstance(cache, Segments):
        return cache.attend(qkv, positions, heads)
    queries, keys, values = split(qkv, positions, cache.kv_heads, cache.head_size, heads)
    same = cache.ids[:, None] == cache.ids[..., None]
    mask = same & visible(positions, positions, heads.window)
    if isinstance(cache, unrolled.Unrolled):
        return unrolled.attend(queries * heads.scale, keys, values, mask, cache)
    keys, values = keys.astype(cache.dtype), values.astype(cache.dtype)
    return attend(queries, [keys], [values], mask, heads), cache
