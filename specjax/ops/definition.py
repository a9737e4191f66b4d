"""The definition of attention in plain JAX, which every kernel is checked against."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from specjax.ops.block import Block, Mask, Positions, held, visible
from specjax.ops.pointwise import Norm, apply, soft_cap
from specjax.ops.xla import product

PerHead = Float[Array, "batch heads tokens size"]
Attended = Float[Array, "batch tokens width"]
"""What attention gives each token, with the heads side by side."""

_SCORE_BYTES = 2**27
"""The most that the scores of one chunk of queries take. 512 queries against 32,768 keys would
otherwise take 2 GB, and more again for their softmax."""
_FEWEST_QUERIES = 32
"""A chunk is never smaller, so that only a prompt, and no round, runs a loop."""


class Attention(NamedTuple):
    """How a layer's heads attend. The two norms share an epsilon."""

    scale: float
    frequencies: np.ndarray | None = None
    """The rotary embedding's radians for each position, for each pair of features that turns."""
    window: int | None = None
    """How many positions a token sees, its own included."""
    cap: float | None = None
    """A soft cap on the scaled scores."""
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    """A norm is over each head, or over all of them if its scale is that long."""
    magnitude: float = 1.0
    """What the rotated features are multiplied by."""
    sinks: Float[Array, " heads"] | None = None
    """A score for each head that takes part in the softmax, and has no value."""
    value_norm: bool = False
    """Whether each head's values are normed as its keys are, but with no scale."""
    ring: int | None = None
    """The cache's size, if each position is stored at its remainder by that."""


class Projections(NamedTuple):
    """A block's queries, keys and values."""

    queries: Array
    keys: Array
    values: Array


def split(
    qkv: Array, positions: Positions, kv_heads: int, size: int, how: Attention
) -> Projections:
    """Cuts the stacked projections into `PerHead` arrays, normed and rotated."""
    stacked = qkv.reshape(*positions.shape, -1, size).swapaxes(1, 2)
    count = stacked.shape[1]
    queries, keys, values = jnp.split(stacked, [count - 2 * kv_heads, count - kv_heads], 1)
    queries, keys = _normalize(how.q_norm, queries), _normalize(how.k_norm, keys)
    if how.value_norm and how.k_norm:
        values = apply(how.k_norm._replace(scale=jnp.ones(size, jnp.float32)), values)
    if how.frequencies is not None:
        queries, keys = (rotate(x, positions, how) for x in (queries, keys))
    return Projections(queries, keys, values)


def _normalize(norm: Norm | None, x: PerHead) -> PerHead:
    if norm is None or len(norm.scale) == x.shape[-1]:
        return apply(norm, x)
    by_token = x.swapaxes(1, 2)
    joined = apply(norm, by_token.reshape(*by_token.shape[:2], -1))
    return joined.reshape(by_token.shape).swapaxes(1, 2)


def rotate(x: Array, positions: Array, how: Attention) -> Array:
    """The rotary embedding of each head."""
    frequencies = np.asarray(how.frequencies)
    angles = positions[:, None, :, None].astype(jnp.float32) * frequencies[None, None, None]
    cos, sin = how.magnitude * jnp.cos(angles), how.magnitude * jnp.sin(angles)
    first, second, rest = jnp.split(x, [len(frequencies), 2 * len(frequencies)], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def attend(
    queries: PerHead, keys: Sequence[PerHead], values: Sequence[PerHead], mask: Mask, how: Attention
) -> Attended:
    """softmax(q k) v over what `mask` shows, with the keys and values in consecutive pieces."""
    batch, _, tokens, size = queries.shape
    grouped = (queries * how.scale).reshape(batch, keys[0].shape[1], -1, size)
    rows = [grouped.astype(keys[0].dtype)] * len(keys)
    if len(keys) > 1:  # or XLA joins the products that share an operand, by copying their keys
        rows = lax.optimization_barrier(rows)
    scores = jnp.concatenate([_product(*pair, 3) for pair in zip(rows, keys, strict=True)], -1)
    scores = soft_cap(scores, how.cap).reshape(batch, -1, tokens, scores.shape[-1])
    weights = _softmax(jnp.where(mask[:, None], scores, -jnp.inf), how.sinks).astype(
        values[0].dtype
    )
    cuts = np.cumsum([piece.shape[2] for piece in values[:-1]], dtype=int)
    pieces = jnp.split(weights.reshape(*grouped.shape[:3], -1), cuts, -1)
    first, *rest = (_product(w, v, 2) for w, v in zip(pieces, values, strict=True))
    return sum(rest, first).reshape(queries.shape).swapaxes(1, 2).reshape(batch, tokens, -1)


def _softmax(scores: Array, sinks: Array | None) -> Array:
    if sinks is None:
        return jax.nn.softmax(scores)
    total = jnp.logaddexp(jax.nn.logsumexp(scores, -1, keepdims=True), sinks[None, :, None, None])
    return jnp.exp(scores - total)


def attend_to_cache(
    queries: PerHead, keys: Sequence[Array], values: Sequence[Array], block: Block, how: Attention
) -> Attended:
    """Attends to the start of a cache. A long chain's queries go a chunk at a time."""
    (batch, count, tokens, _), length = queries.shape, sum(piece.shape[2] for piece in keys)
    if not block.is_chain:
        return attend(queries, keys, values, block.sees(length, how.window, how.ring), how)

    def chunk(queries: Array, positions: Array) -> Array:
        mask = visible(positions, held(block.positions, length, how.ring), how.window)
        return attend(queries, keys, values, mask, how)

    score_bytes = batch * count * length * np.dtype(np.float32).itemsize
    if tokens <= (most := max(_FEWEST_QUERIES, _SCORE_BYTES // score_bytes)):
        return chunk(queries, block.positions)
    chunks = math.ceil(tokens / most)
    at = np.minimum(np.arange(tokens + -tokens % chunks), tokens - 1).reshape(chunks, -1)
    attended = lax.map(lambda at: chunk(queries[:, :, at], block.positions[:, at]), at)
    return attended.swapaxes(0, 1).reshape(batch, at.size, -1)[:, :tokens]


def _product(rows: Array, cache: Array, axis: int) -> Array:
    """Each head's product with an axis of its cache, which `einsum` would transpose first."""
    axes = ((3,), (axis,)), ((0, 1), (0, 1))
    return product(functools.partial(lax.dot_general, dimension_numbers=axes), rows, cache)
