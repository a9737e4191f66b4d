"""The definition of attention in plain JAX, which every kernel is checked against."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.ops.pointwise import Norm, apply, soft_cap
from specjax.ops.xla import product

PADDING = 2**30
"""The position of a token that only fills a static shape. It lies past the end of every cache, so
JAX's own indexing drops the write."""

PerHead = Float[Array, "batch heads tokens size"]
Mixed = Float[Array, "batch tokens width"]
Positions = Int[Array, "batch tokens"]

_SCORE_BYTES = 2**27
"""The most that the scores of one block of queries take. A chunk of 512 against 32,768 keys would
otherwise take 2 GB, and more again for their softmax."""
_FEWEST_QUERIES = 32
"""A block is never smaller, so that only a prompt, and no round, runs a loop."""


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


def split(
    qkv: Array, positions: Positions, kv_heads: int, size: int, heads: Heads
) -> tuple[PerHead, PerHead, PerHead]:
    """Queries, keys and values, normed and rotated."""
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


def visible(queries: Array, keys: Array, window: int | None) -> Bool[Array, "batch queries keys"]:
    """Who sees whom, from their positions. Padding sees all, so as to stay finite."""
    age = queries[..., None] - keys[:, None]
    if window is None:
        return age >= 0
    return (age >= 0) & ((age < window) | (queries[..., None] >= PADDING))


def attend(
    queries: PerHead, keys: Sequence[PerHead], values: Sequence[PerHead], mask: Array, heads: Heads
) -> Mixed:
    """softmax(q k) v over what `mask` shows, with the keys and values in consecutive pieces."""
    batch, _, tokens, size = queries.shape
    grouped = (queries * heads.scale).reshape(batch, keys[0].shape[1], -1, size)
    rows = [grouped.astype(keys[0].dtype)] * len(keys)
    if len(keys) > 1:  # or XLA joins the products that share an operand, by copying their keys
        rows = lax.optimization_barrier(rows)
    scores = jnp.concatenate([_product(*pair, 3) for pair in zip(rows, keys, strict=True)], -1)
    scores = soft_cap(scores, heads.cap).reshape(batch, -1, tokens, scores.shape[-1])
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf)).astype(values[0].dtype)
    cuts = np.cumsum([piece.shape[2] for piece in values[:-1]], dtype=int)
    pieces = jnp.split(weights.reshape(*grouped.shape[:3], -1), cuts, -1)
    first, *rest = (_product(w, v, 2) for w, v in zip(pieces, values, strict=True))
    return sum(rest, first).reshape(queries.shape).swapaxes(1, 2).reshape(batch, tokens, -1)


def attend_causally(
    queries: PerHead,
    keys: Sequence[PerHead],
    values: Sequence[PerHead],
    positions: Positions,
    heads: Heads,
) -> Mixed:
    """Against the start of a cache, a block of queries at a time if their scores would be large."""
    (batch, count, tokens, _), length = queries.shape, sum(piece.shape[2] for piece in keys)

    def block(queries: Array, positions: Array) -> Array:
        mask = visible(positions, jnp.arange(length)[None], heads.window)
        return attend(queries, keys, values, mask, heads)

    most = max(_FEWEST_QUERIES, _SCORE_BYTES // (4 * batch * count * length))
    if tokens <= most:
        return block(queries, positions)
    blocks = -(-tokens // most)
    at = np.minimum(np.arange(blocks * -(-tokens // blocks)), tokens - 1).reshape(blocks, -1)
    mixed = lax.map(lambda at: block(queries[:, :, at], positions[:, at]), at)
    return mixed.swapaxes(0, 1).reshape(batch, at.size, -1)[:, :tokens]


def _product(rows: Array, cache: Array, axis: int) -> Array:
    """For each row and head, summed over an axis of the cache. `einsum` would transpose it."""
    axes = ((3,), (axis,)), ((0, 1), (0, 1))
    return product(functools.partial(lax.dot_general, dimension_numbers=axes), rows, cache)
