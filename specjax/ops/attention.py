"""Causal attention against a cache that is indexed by position."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.ops import native, paged, unrolled
from specjax.ops.caches import PADDING, KeyValues, Segments, distinct, storable, write
from specjax.ops.paged import Pages
from specjax.ops.pointwise import Norm, apply, soft_cap

MAX_HEAD_SIZE = 256  # kBlock in multiply.h

_SHORTEST = 512
"""The least of a cache that plain JAX reads. Each doubling from there is one more branch."""


class Heads(NamedTuple):
    """How a layer's heads attend. The two norms share an epsilon."""

    scale: float
    frequencies: np.ndarray | None = None
    """Those of the rotary embedding."""
    window: int | None = None
    """How many positions a token sees, its own included."""
    cap: float | None = None
    """A soft cap on the scaled scores."""
    q_norm: Norm | None = None
    k_norm: Norm | None = None


Memory = TypeVar("Memory", KeyValues, Pages, Segments)


def attention(
    qkv: Float[Array, "batch tokens projections"],
    positions: Int[Array, "batch tokens"],
    cache: Memory,
    heads: Heads,
) -> tuple[Float[Array, "batch tokens width"], Memory]:
    """Writes each token's key and value at its position, then attends to all up to that position.

    `qkv` holds the queries' heads, then the keys' and the values'.
    """
    if isinstance(cache, Segments):
        queries, keys, values = _split(qkv, positions, cache.kv_heads, cache.head_size, heads)
        same = cache.ids[:, None] == cache.ids[..., None]
        visible = same & _visible(positions, positions, heads.window)
        if isinstance(cache, unrolled.Unrolled):
            return unrolled.attend(queries * heads.scale, keys, values, visible, cache)
        keys, values = keys.astype(cache.dtype), values.astype(cache.dtype)
        return _attend(queries, keys, values, visible, heads), cache
    if isinstance(cache, Pages):
        *_, paired, size = cache.entries.shape
        parts = storable(*_split(qkv, positions, paired // 2, size, heads), cache.entries.dtype)
        how: Any = {"sm_scale": heads.scale, "sliding_window": heads.window, "soft_cap": heads.cap}
        return paged.attend(*parts, positions, cache, **how)
    if cache.backend == "cudnn":
        return _cudnn_attention(qkv, positions, cache, heads)
    if cache.backend != "jax":
        return _native_attention(qkv, positions, cache, heads)
    _, kv_heads, _, size = cache.keys.shape
    parts = _split(qkv, positions, kv_heads, size, heads)
    queries, keys, values = storable(*parts, cache.values.dtype)
    keys, values = write(cache.keys, keys, positions), write(cache.values, values, positions)
    mixed = _attend_live(queries, keys, values, positions, heads)
    return mixed, replace(cache, keys=keys, values=values)


def _attend_live(
    queries: Array, keys: Array, values: Array, positions: Array, heads: Heads
) -> Array:
    """Over the shortest of some prefixes of the cache that holds every row."""

    def over(length: int) -> Array:
        visible = _visible(positions, jnp.arange(length)[None], heads.window)
        return _attend(queries, keys[:, :, :length], values[:, :, :length], visible, heads)

    capacity = keys.shape[2]
    shorter = [_SHORTEST << i for i in range(((capacity - 1) // _SHORTEST).bit_length())]
    last = jnp.where(positions < capacity, positions, 0).max()
    branches = [functools.partial(over, length) for length in (*shorter, capacity)]
    return lax.switch((last >= jnp.array(shorter, jnp.int32)).sum(), branches)


def _cudnn_attention(
    qkv: Array, positions: Array, cache: KeyValues, heads: Heads
) -> tuple[Array, KeyValues]:
    """With a mask, since `is_causal` aligns the first query with the first key."""
    (batch, tokens), (_, capacity, kv_heads, size) = positions.shape, cache.keys.shape
    parts = storable(*_split(qkv, positions, kv_heads, size, heads), cache.keys.dtype)
    queries, *new = (x.swapaxes(1, 2).astype(cache.keys.dtype) for x in parts)
    at = jnp.arange(batch)[:, None], distinct(positions)
    keys, values = (
        old.at[at].set(x, mode="drop", unique_indices=True)
        for old, x in zip((cache.keys, cache.values), new, strict=True)
    )
    padding = (0, 0), (0, tokens % 2)  # cuDNN takes a mask only for even lengths
    seen = jnp.pad(jnp.where(positions < capacity, positions, 0), padding)
    mixed = jax.nn.dot_product_attention(
        jnp.pad(queries, (*padding, (0, 0), (0, 0))),
        keys,
        values,
        mask=_visible(seen, jnp.arange(capacity)[None], heads.window)[:, None],
        scale=heads.scale,
        query_seq_lengths=jnp.full(batch, seen.shape[1], jnp.int32),
        key_value_seq_lengths=seen.max(-1).astype(jnp.int32) + 1,
        implementation="cudnn",
    )
    mixed = mixed[:, :tokens].reshape(batch, tokens, -1).astype(jnp.float32)
    return mixed, replace(cache, keys=keys, values=values)


def _visible(queries: Array, keys: Array, window: int | None) -> Array:
    """[batch, queries, keys], from their positions. Padding sees all, so as to stay finite."""
    age = queries[..., None] - keys[:, None]
    if window is None:
        return age >= 0
    return (age >= 0) & ((age < window) | (queries[..., None] >= PADDING))


def _split(
    qkv: Array, positions: Array, kv_heads: int, size: int, heads: Heads
) -> tuple[Array, Array, Array]:
    """Queries, keys and values as [batch, heads, tokens, size], normed and rotated."""
    stacked = qkv.reshape(*positions.shape, -1, size).swapaxes(1, 2)
    count = stacked.shape[1]
    queries, keys, values = jnp.split(stacked, [count - 2 * kv_heads, count - kv_heads], 1)
    queries, keys = apply(heads.q_norm, queries), apply(heads.k_norm, keys)
    if heads.frequencies is not None:
        queries, keys = (_rotate(x, positions, heads.frequencies) for x in (queries, keys))
    return queries, keys, values


def _rotate(x: Array, positions: Array, frequencies: np.ndarray) -> Array:
    angles = positions[:, None, :, None].astype(jnp.float32) * frequencies[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _attend(queries: Array, keys: Array, values: Array, visible: Array, heads: Heads) -> Array:
    batch, _, tokens, size = queries.shape
    grouped = (queries * heads.scale).reshape(batch, keys.shape[1], -1, size).astype(keys.dtype)
    scores = soft_cap(_product(grouped, keys, 3), heads.cap).reshape(
        batch, -1, tokens, keys.shape[2]
    )
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)).astype(values.dtype)
    mixed = _product(weights.reshape(*grouped.shape[:3], -1), values, 2)
    return mixed.reshape(queries.shape).swapaxes(1, 2).reshape(batch, tokens, -1)


def _product(rows: Array, cache: Array, axis: int) -> Array:
    """For each row and head, summed over an axis of the cache. `einsum` would transpose it."""
    axes = ((3,), (axis,)), ((0, 1), (0, 1))
    return jax.lax.dot_general(rows, cache, axes, preferred_element_type=jnp.float32)


def _native_attention(
    qkv: Array, positions: Array, cache: KeyValues, heads: Heads
) -> tuple[Array, KeyValues]:
    batch, kv_heads, _, size, _ = cache.keys.shape
    group = qkv.shape[-1] // (kv_heads * size) - 2
    rotary = None if heads.frequencies is None else jnp.asarray(heads.frequencies)
    (q_scale, epsilon), (k_scale, _) = map(native.rms_operands, (heads.q_norm, heads.k_norm))
    native.check_shapes(
        (qkv, (batch, positions.shape[1], (group + 2) * kv_heads * size)),
        (positions, qkv.shape[:2]),
        (rotary, (size // 2,)),
        (q_scale, (size,)),
        (k_scale, (size,)),
    )
    if size > MAX_HEAD_SIZE:
        raise ValueError(f"The kernels take heads of up to {MAX_HEAD_SIZE} features, not {size}.")
    mixed, keys, values = jax.ffi.ffi_call(
        "specjax_attention",
        (
            jax.ShapeDtypeStruct((*positions.shape, group * kv_heads * size), jnp.float32),
            jax.ShapeDtypeStruct(cache.keys.shape, cache.keys.dtype),
            jax.ShapeDtypeStruct(cache.values.shape, cache.values.dtype),
        ),
        input_output_aliases={5: 1, 6: 2},
        vmap_method="sequential",
    )(
        native.operand(qkv),
        positions.astype(jnp.int32),
        *map(native.operand, (rotary, q_scale, k_scale)),
        cache.keys,
        cache.values,
        isa=cache.backend,
        format=native.format_code(cache.keys.dtype),
        scale=np.float32(heads.scale),
        cap=np.float32(heads.cap or 0),
        epsilon=epsilon,
        window=np.int64(heads.window or PADDING),
    )
    return mixed, KeyValues(keys, values, cache.backend)
