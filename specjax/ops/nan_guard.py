"""Keeps NaN out of a fused kernel's cache.

Those kernels hide a position by adding a large negative number to its score, which hides no NaN:
one in a draft that will be rejected would spoil the tokens before it. So a bad key or value is
stored as zero, and its own token's query is made NaN instead, which stays within that token.

The tokens after it must not go on as if all were well. The bad one is NaN in every later layer, so
it is enough that the last layer remembers where it was, and spoils the queries from there on.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.ops.block import PADDING, Mask, Positions
from specjax.ops.caches import CacheShape
from specjax.ops.definition import Projections

_LARGEST = 2.0**20
"""Far above any trained model's keys and values, and too small for a score to outweigh a mask."""

FirstBad = Int[Array, "batch 1 shards"] | None
"""In the last layer, each row's first bad position, or `PADDING`. It has the axes of the cache, so
that on a mesh each device keeps the record of its own heads."""


def empty_record(shape: CacheShape) -> FirstBad:
    sizes = shape.batch, 1, shape.shards
    return jnp.full(sizes, PADDING, jnp.int32) if shape.last_layer else None


def guard(
    new: Projections,
    positions: Positions,
    first_bad: FirstBad,
    dtype: jnp.dtype,
    among: Mask | None = None,
) -> tuple[Projections, FirstBad]:
    """Safe projections, as [batch, tokens, heads, size] in `dtype`, and the updated record.

    In a block with a mask `among` its own tokens, a bad one spoils only those that see it. It is
    not recorded, since no round keeps it.
    """
    queries, keys, values = (x.swapaxes(1, 2) for x in new)
    largest = min(_LARGEST, float(jnp.finfo(dtype).max))
    good_keys, good_values = jnp.abs(keys) <= largest, jnp.abs(values) <= largest
    good = jnp.repeat(good_keys & good_values, queries.shape[2] // keys.shape[2], 2)
    if first_bad is not None:
        at = positions[..., None].astype(jnp.int32)
        is_good = good.all((2, 3))
        if among is None:
            found = jnp.where(is_good[..., None], PADDING, at).min(1, keepdims=True)
        else:
            found, is_good = jnp.full_like(first_bad, PADDING), is_good | (positions >= PADDING)
            good &= (is_good[:, None] | ~among).all(-1)[..., None, None]
        # A write at or before the recorded position rolls it back.
        first_bad = jnp.where(at.min(1, keepdims=True) > first_bad, first_bad, found)
        good &= ((at < first_bad) | (at >= PADDING))[..., None]
    parts = (good, queries, jnp.nan), (good_keys, keys, 0), (good_values, values, 0)
    return Projections(*(jnp.where(ok, x, bad).astype(dtype) for ok, x, bad in parts)), first_bad
