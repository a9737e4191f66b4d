"""Causal attention against a cache that is indexed by position."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.ops import native
from specjax.ops.pointwise import Norm, apply, soft_cap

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
    heads: Heads,
) -> tuple[Float[Array, "batch tokens width"], Memory]:
    """Writes each token's key and value at its position, then attends to all up to that position.

    `qkv` holds the queries' heads, then the keys' and the values'.
    """
    if isinstance(cache, Segments):
        queries, keys, values = _split(qkv, positions, cache.kv_heads, cache.head_size, heads)
        same = cache.ids[:, None] == cache.ids[..., None]
        visible = same & _visible(positions, positions, heads.window)
        keys, values = keys.astype(cache.dtype), values.astype(cache.dtype)
        return _attend(queries, keys, values, visible, heads), cache
    if cache.backend != "jax":
        return _native_attention(qkv, positions, cache, heads)
    kv_heads, size = cache.keys.shape[1], cache.keys.shape[3]
    queries, keys, values = _split(qkv, positions, kv_heads, size, heads)
    # A hidden position has weight 0, but 0 times NaN is NaN. So a bad value moves into its key,
    # where the mask does hide it.
    sound = jnp.isfinite(values.astype(cache.values.dtype))
    keys, values = jnp.where(sound, keys, jnp.nan), jnp.where(sound, values, 0)
    keys, values = _write(cache.keys, keys, positions), _write(cache.values, values, positions)
    visible = _visible(positions, jnp.arange(keys.shape[2])[None], heads.window)
    return _attend(queries, keys, values, visible, heads), KeyValues(keys, values, "jax")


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


def _write(cache: Array, new: Array, positions: Array) -> Array:
    rows, heads = jnp.ogrid[: cache.shape[0], : cache.shape[1]]
    at = cache.at[rows[..., None], heads[..., None], positions[:, None]]
    return at.set(new.astype(cache.dtype), mode="drop")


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
