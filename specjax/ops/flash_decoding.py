"""cuDNN's attention for the few masked queries of a round, spread over the whole GPU.

Given a mask, the kernel gives each query head to one multiprocessor, which walks the whole row. So
the heads that share their keys become queries of one head, and a long row is cut into splits that
run side by side, as in Flash-Decoding (Dao et al., 2023). Neither moves the cache.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

MOST_QUERIES = 32
"""More tokens than this are a prompt's, and keep the GPU busy as they are."""

TILE = 128
"""The kernel's tile of keys. A capacity is a multiple of it, which also aligns the mask's rows."""
_SPLIT = 512
"""The best size for a split. On an H100, 256 was slower."""
_MOST_SPLITS, _MOST_PROGRAMS = 32, 512
"""For a row, and for all rows and heads. An empty split takes time too, so there are only enough
to fill an H100's 132 multiprocessors a few times."""

Partial = tuple[Array, Array]
"""Attention over some of the keys, and the log of its softmax's sum."""
_NOTHING = np.float32(0), np.float32(-1e30)
"""The `Partial` of no keys. The difference of two infinite logs would be NaN."""


def attend(
    scale: float,
    queries: Float[Array, "batch tokens heads size"],
    keys: Float[Array, "batch capacity kv_heads size"],
    values: Float[Array, "batch capacity kv_heads size"],
    lengths: Int[Array, " batch"],
    mask: Bool[Array, "#batch 1 tokens capacity"],
) -> Float[Array, "batch tokens heads size"]:
    """As `flash_attention`."""
    (batch, tokens, heads, size), (capacity, kv_heads) = queries.shape, keys.shape[1:3]
    grouped = queries.reshape(batch, tokens, kv_heads, -1, size).swapaxes(2, 3)
    grouped = grouped.reshape(batch, -1, kv_heads, size)
    mask = jnp.broadcast_to(mask, (batch, 1, tokens, capacity)).repeat(heads // kv_heads, 2)
    if (splits := count_splits(capacity, batch * kv_heads)) > 1:
        attended = _in_splits(splits, scale, grouped, keys, values, lengths, mask)
    else:
        attended = kernel(scale, grouped, keys, values, lengths, mask)[0]
    return attended.reshape(batch, tokens, -1, kv_heads, size).swapaxes(2, 3).reshape(queries.shape)


def count_splits(capacity: int, programs: int) -> int:
    """The number nearest to the best that cuts a capacity into whole tiles."""
    best, tiles = min(capacity / _SPLIT, _MOST_SPLITS, _MOST_PROGRAMS / programs), capacity // TILE
    divisors = (count for count in range(1, 2 * _MOST_SPLITS) if tiles % count == 0)
    return min(divisors, key=lambda count: abs(math.log(count / best)))


def _in_splits(
    splits: int,
    scale: float,
    queries: Array,
    keys: Array,
    values: Array,
    lengths: Array,
    mask: Array,
) -> Array:
    """Each split is a row of its own. Its result is weighted by its share of the softmax's sum."""
    batch, count, heads, size = queries.shape
    span = keys.shape[1] // splits
    mask &= jnp.arange(keys.shape[1])[None, None, None] < lengths[:, None, None, None]
    mask = mask.reshape(batch, count, splits, span).swapaxes(1, 2)
    filled = (lengths[:, None] - span * jnp.arange(splits, dtype=jnp.int32)[None]).clip(1, span)
    keys, values = (x.reshape(-1, span, heads, size) for x in (keys, values))
    queries, masks = queries.repeat(splits, 0), mask.reshape(-1, 1, count, span)
    parts, log_sums = kernel(scale, queries, keys, values, filled.ravel(), masks)
    # A query's results in a split that shows it nothing may be anything, NaN included.
    seen = mask.any(-1)[..., None, None]
    parts = parts.reshape(batch, splits, count, heads, size).astype(jnp.float32)
    log_sums = log_sums.reshape(batch, splits, heads, count, 1).swapaxes(2, 3)
    given = jnp.broadcast_arrays(parts, log_sums)
    given = [jnp.where(seen, x, nothing) for x, nothing in zip(given, _NOTHING, strict=True)]
    return lax.reduce(tuple(given), _NOTHING, _merge, [1])[0].astype(queries.dtype)


def _merge(first: Partial, second: Partial) -> Partial:
    """Attention over two sets of keys, from that over each. As one reduction it is one kernel."""
    share = jax.nn.sigmoid(second[1] - first[1])
    return first[0] + share * (second[0] - first[0]), jnp.logaddexp(first[1], second[1])


def kernel(
    scale: float, queries: Array, keys: Array, values: Array, lengths: Array, mask: Array
) -> tuple[Float[Array, "batch tokens heads size"], Float[Array, "batch heads tokens"]]:
    """The result, and the log of each softmax's sum.

    JAX's public function would round that log to 16 bits, which moves a split's share by several
    percent. If this private one goes away, `load`'s trial fails and plain attention is used.
    """
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    return dot_product_attention(
        queries,
        keys,
        values,
        mask=mask,
        q_seqlen=jnp.full_like(lengths, queries.shape[1]),
        kv_seqlen=lengths,
        scale=scale,
        mask_type=MaskType.PADDING,
        return_residual=True,
    )
