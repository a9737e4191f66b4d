"""Causal attention against a cache that is indexed by position. Its format says how."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.ops import unrolled
from specjax.ops.caches import KeyValues, Pieces, Segments
from specjax.ops.cudnn import CudnnCache, OneRow
from specjax.ops.heads import Heads, Mixed, Positions, attend, split, visible
from specjax.ops.paged import Pages
from specjax.ops.panels import Panels

LayerCache = KeyValues | Pieces | CudnnCache | Pages | Panels

_LONG = 1024
"""A prompt is read in place if the capacity is at least this many times the batch. That costs a
little for each other row, and saves allocating, clearing and copying a whole row."""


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


def lend_row(whole: Any, empty: Any, row: Array) -> Any:
    """The state of one `empty` row, with views into a batch's caches in place of its own caches,
    where the format has such views and they pay."""

    def choose(whole: Any, empty: Any) -> Any:
        long = isinstance(whole, CudnnCache) and whole.keys.shape[1] >= _LONG * len(whole.keys)
        return OneRow(whole, row) if long else empty

    return jax.tree.map(choose, whole, empty, is_leaf=lambda node: isinstance(node, CudnnCache))


def return_row(whole: Any, one: Any, row: Array) -> Any:
    """The batch's state with one row replaced, which `lend_row` may have lent."""

    def put(one: Any, whole: Any) -> Any:
        if isinstance(one, OneRow):
            return one.whole
        return lax.dynamic_update_slice_in_dim(whole, one, row, 0)

    return jax.tree.map(put, one, whole, is_leaf=lambda node: isinstance(node, OneRow))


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
