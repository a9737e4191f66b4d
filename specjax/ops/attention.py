"""Causal attention against a cache that is indexed by position."""

import math
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.ops import native

PADDING = 2**30
"""The position of a token that only fills a static shape. It lies past the end of every cache, so
JAX's own indexing drops the write."""

MAX_HEAD_SIZE = 256  # kBlock in multiply.h


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyValues:
    """One layer's cache: [batch, heads, capacity, size] for "jax", and panels for the kernels."""

    keys: Array
    values: Array
    backend: str = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """Stands in for a cache in training, where each row packs several whole sequences."""

    ids: Int[Array, "batch tokens"]
    """Equal for the tokens of one sequence."""
    kv_heads: int = field(metadata={"static": True})
    head_size: int = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})


Memory = TypeVar("Memory", KeyValues, Segments)


def empty_cache(
    batch: int, heads: int, capacity: int, size: int, dtype: DTypeLike, backend: str
) -> KeyValues:
    """A cache for weights of the given dtype."""
    if backend == "jax":
        # XLA's CPU backend would widen a whole 16-bit cache for each write, and narrow it again.
        dtype = jnp.float32 if jax.default_backend() == "cpu" else dtype
        keys = values = (batch, heads, capacity, size)
        return KeyValues(jnp.zeros(keys, dtype), jnp.zeros(values, dtype), backend)
    width = native.panel_width(backend)
    return KeyValues(
        jnp.zeros((batch, heads, math.ceil(capacity / width), size, width), dtype),
        jnp.zeros((batch, heads, math.ceil(size / width), capacity, width), dtype),
        backend,
    )


def attention(
    qkv: Float[Array, "batch tokens projections"],
    positions: Int[Array, "batch tokens"],
    cache: Memory,
    *,
    frequencies: np.ndarray | None,
    scale: float,
) -> tuple[Float[Array, "batch tokens width"], Memory]:
    """Writes each token's key and value at its position, then attends to all up to that position.

    `qkv` holds the queries' heads, then the keys' and the values'. `frequencies` are those of the
    rotary embedding, if there is one.
    """
    if isinstance(cache, Segments):
        queries, keys, values = _split(qkv, positions, cache.kv_heads, cache.head_size, frequencies)
        same = cache.ids[:, None] == cache.ids[..., None]
        visible = same & (positions[:, None] <= positions[..., None])
        keys, values = keys.astype(cache.dtype), values.astype(cache.dtype)
        return _attend(queries * scale, keys, values, visible), cache
    if cache.backend != "jax":
        return _native_attention(qkv, positions, cache, frequencies, scale)
    kv_heads, size = cache.keys.shape[1], cache.keys.shape[3]
    queries, keys, values = _split(qkv, positions, kv_heads, size, frequencies)
    # A hidden position has weight 0, but 0 times NaN is NaN. So a bad value moves into its key,
    # where the mask does hide it.
    sound = jnp.isfinite(values.astype(cache.values.dtype))
    keys, values = jnp.where(sound, keys, jnp.nan), jnp.where(sound, values, 0)
    keys, values = _write(cache.keys, keys, positions), _write(cache.values, values, positions)
    visible = jnp.arange(keys.shape[2])[None, None] <= positions[..., None]
    return _attend(queries * scale, keys, values, visible), KeyValues(keys, values, "jax")


def _split(
    qkv: Array, positions: Array, kv_heads: int, size: int, frequencies: np.ndarray | None
) -> tuple[Array, Array, Array]:
    """Queries, keys and values as [batch, heads, tokens, size], the first two rotated."""
    heads = qkv.reshape(*positions.shape, -1, size).swapaxes(1, 2)
    count = heads.shape[1]
    queries, keys, values = jnp.split(heads, [count - 2 * kv_heads, count - kv_heads], 1)
    if frequencies is not None:
        queries, keys = (_rotate(x, positions, frequencies) for x in (queries, keys))
    return queries, keys, values


def _rotate(x: Array, positions: Array, frequencies: np.ndarray) -> Array:
    angles = positions[:, None, :, None].astype(jnp.float32) * frequencies[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _write(cache: Array, new: Array, positions: Array) -> Array:
    rows, heads = jnp.ogrid[: cache.shape[0], : cache.shape[1]]
    at = cache.at[rows[..., None], heads[..., None], positions[:, None]]
    return at.set(new.astype(cache.dtype), mode="drop")


def _attend(queries: Array, keys: Array, values: Array, visible: Array) -> Array:
    batch, _, tokens, size = queries.shape
    grouped = queries.reshape(batch, keys.shape[1], -1, size).astype(keys.dtype)
    scores = _product(grouped, keys, 3).reshape(batch, -1, tokens, keys.shape[2])
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)).astype(values.dtype)
    mixed = _product(weights.reshape(*grouped.shape[:3], -1), values, 2)
    return mixed.reshape(queries.shape).swapaxes(1, 2).reshape(batch, tokens, -1)


def _product(rows: Array, cache: Array, axis: int) -> Array:
    """For each row and head, summed over an axis of the cache. `einsum` would transpose it."""
    axes = ((3,), (axis,)), ((0, 1), (0, 1))
    return jax.lax.dot_general(rows, cache, axes, preferred_element_type=jnp.float32)


def _native_attention(
    qkv: Array, positions: Array, cache: KeyValues, frequencies: np.ndarray | None, scale: float
) -> tuple[Array, KeyValues]:
    batch, kv_heads, _, size, _ = cache.keys.shape
    group = qkv.shape[-1] // (kv_heads * size) - 2
    rotary = None if frequencies is None else jnp.asarray(frequencies)
    native.check_shapes(
        (qkv, (batch, positions.shape[1], (group + 2) * kv_heads * size)),
        (positions, qkv.shape[:2]),
        (rotary, (size // 2,)),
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
        input_output_aliases={3: 1, 4: 2},
        vmap_method="sequential",
    )(
        native.operand(qkv),
        positions.astype(jnp.int32),
        native.operand(rotary),
        cache.keys,
        cache.values,
        isa=cache.backend,
        format=native.format_code(cache.keys.dtype),
        scale=np.float32(scale),
    )
    return mixed, KeyValues(keys, values, cache.backend)
