"""Flash-Decoding (Dao et al., 2023) for the few queries of a round, in Pallas for Mosaic GPU.

The queries that share a head of keys are the rows of one product. A row's tiles of keys are dealt
out in turn among some splits, so that a short row is spread as evenly as a long one. XLA then
weights each split's result by its share of the softmax's sum.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

Ref = Any
"""A reference to memory or to a barrier. Pallas exports no type for it."""

_ROWS = 64
"""The left operand of a tensor core's instruction always has this many rows."""
_ALIGNMENT, _SWIZZLE = 8, 128
"""Shared memory is laid out in tiles of so many rows, of up to so many bytes."""
_PROGRAMS = 132
"""The multiprocessors of an H100 or H200. A program takes over half of one's shared memory."""
_KEYS, _STAGES = 64, 2
"""A tile's keys, and the tiles in flight. Small tiles spread a short row over many programs."""
_MOST_SPLITS = 16
"""Each adds a term to the merge. With 8 heads of keys, this many fill the GPU for one row."""
_HIDDEN = -1e30
"""The score of a masked key. The difference of two infinite scores would be NaN."""


class _Arrays(NamedTuple):
    queries: Ref
    keys: Ref
    values: Ref
    mask: Ref


class _Softmax(NamedTuple):
    """For each query, over the keys so far. Scores are logarithms to base 2."""

    weighted: Array
    largest: Array
    total: Array


def count_splits(queries: Array, keys: Array) -> int:
    """As many as can all run at once. It is 0 for a batch that fills the GPU without splits."""
    (batch, tokens, heads, _), (capacity, kv_heads) = queries.shape, keys.shape[1:3]
    programs = batch * kv_heads * math.ceil(tokens * heads / kv_heads / _ROWS)
    return min(_MOST_SPLITS, capacity // _KEYS, _PROGRAMS // programs)


def attend(
    scale: float,
    queries: Float[Array, "batch tokens heads size"],
    keys: Float[Array, "batch capacity kv_heads size"],
    values: Float[Array, "batch capacity kv_heads size"],
    lengths: Int[Array, " batch"],
    mask: Bool[Array, "#batch 1 tokens capacity"] | None,
) -> Float[Array, "batch tokens heads size"]:
    """As `flash_attention`."""
    (batch, tokens, heads, size), (capacity, kv_heads) = queries.shape, keys.shape[1:3]
    count, splits = tokens * heads // kv_heads, count_splits(queries, keys)
    seen = jnp.arange(capacity)[None, None] < lengths[:, None, None]
    seen = jnp.broadcast_to(seen if mask is None else seen & mask[:, 0], (batch, tokens, capacity))
    seen = _in_tiles(seen.repeat(heads // kv_heads, 1).astype(jnp.int8))
    grouped = queries.reshape(batch, tokens, kv_heads, -1, size).swapaxes(1, 2)
    grouped = _in_tiles(grouped.reshape(batch * kv_heads, count, size))
    found = _launch(scale, splits, count, _Arrays(grouped, keys, values, seen), lengths)
    each = (list(x.reshape(splits, batch, kv_heads, -1, size)[:, :, :, :count]) for x in found)
    attended = _weighted_mean(*each).reshape(batch, kv_heads, tokens, -1).swapaxes(1, 2)
    return attended.reshape(queries.shape).astype(queries.dtype)


def _in_tiles(x: Array) -> Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _ROWS), (0, 0)))


def _weighted_mean(parts: Sequence[Array], log_weights: Sequence[Array]) -> Array:
    """Written term by term, since XLA would give each reduction a kernel of its own."""
    largest = functools.reduce(jnp.maximum, log_weights)
    weights = [jnp.exp2(x - largest) for x in log_weights]
    terms = [weight * part.astype(jnp.float32) for weight, part in zip(weights, parts, strict=True)]
    return functools.reduce(jnp.add, terms) / functools.reduce(jnp.add, weights)


def _launch(scale: float, splits: int, count: int, given: _Arrays, lengths: Array) -> list[Array]:
    """Each split's result for `count` queries, and beside each feature the log of its sum."""
    (groups, padded, size), dtype = given.queries.shape, given.queries.dtype
    sizes = splits, groups, padded // _ROWS, min(_ROWS, count + -count % _ALIGNMENT), size
    shared = _Arrays(
        _tiled((_ROWS, size), dtype),
        _tiled((_STAGES, _KEYS, size), dtype),
        _tiled((_STAGES, _KEYS, size), dtype),
        _tiled((_STAGES, _ROWS, _KEYS), jnp.int8),
    )
    barriers = gpu.Barrier(num_arrivals=3, num_barriers=_STAGES), gpu.Barrier()
    return gpu.kernel(
        functools.partial(_split, scale),
        out_type=[jax.ShapeDtypeStruct(sizes, kind) for kind in (dtype, jnp.float32)],
        scratch_types=(shared, _tiled((_ROWS, size), jnp.float32), *barriers),
        grid=(len(lengths), groups // len(lengths), padded // _ROWS * splits),
        grid_names=("row", "head", "part"),
        kernel_name="attention",
        compiler_params=gpu.CompilerParams(approx_math=True),
    )(given, lengths)


def _tiled(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    """Shared memory as the tensor cores read it."""
    size = jnp.dtype(dtype).itemsize
    swizzle = min(_SWIZZLE, shape[-1] * size)
    transforms = gpu.TilingTransform((_ALIGNMENT, swizzle // size)), gpu.SwizzleTransform(swizzle)
    return gpu.SMEM(shape, dtype, transforms=transforms)


def _split(
    scale: float,
    given: _Arrays,
    lengths: Ref,
    parts: Ref,
    log_sums: Ref,
    shared: _Arrays,
    shared_logs: Ref,
    filled: Ref,
    queries_read: Ref,
) -> None:
    """One program: a tile of queries against one split's keys. `filled` is a stage's barrier."""
    row, head, part = map(lax.axis_index, ("row", "head", "part"))
    (splits, _, _, kept, size), group = parts.shape, row * given.keys.shape[2] + head
    tile, split = lax.div(part, splits), lax.rem(part, splits)
    queries = pl.ds(tile * _ROWS, _ROWS)
    gpu.copy_gmem_to_smem(given.queries.at[group, queries], shared.queries, queries_read)
    steps = lax.div(lengths[row] + (splits - split) * _KEYS - 1, splits * _KEYS)

    def fill(step: Array) -> None:
        stage, at = lax.rem(step, _STAGES), pl.ds((step * splits + split) * _KEYS, _KEYS)
        sources = [x.at[row, at, head] for x in (given.keys, given.values)]
        sources.append(given.mask.at[row, queries, at])
        for source, ring in zip(sources, (shared.keys, shared.values, shared.mask), strict=True):
            gpu.copy_gmem_to_smem(source, ring.at[stage], filled.at[stage])

    def read(step: Array, so_far: _Softmax) -> _Softmax:
        stage = lax.rem(step, _STAGES)
        gpu.barrier_wait(filled.at[stage])
        scores = _product(shared.queries, shared.keys.at[stage].transpose((1, 0)))
        scores = jnp.where(shared.mask[stage] != 0, scores * (scale / math.log(2)), _HIDDEN)
        so_far = _with_keys(so_far, scores, shared.values.at[stage])
        pl.when(step + _STAGES < steps)(lambda: fill(step + _STAGES))
        return so_far

    pl.loop(0, jnp.minimum(steps, _STAGES))(fill)
    gpu.barrier_wait(queries_read)
    weighted, largest, total = lax.fori_loop(0, steps, read, _no_keys(size))
    shared.queries[...] = (weighted * _along_rows(1 / total, size)).astype(parts.dtype)
    shared_logs[...] = _along_rows(largest + jnp.log2(total), size)
    gpu.commit_smem()
    for source, out in (shared.queries, parts), (shared_logs, log_sums):
        gpu.copy_smem_to_gmem(source.at[:kept], out.at[split, group, tile])
    gpu.wait_smem_to_gmem(0)


def _no_keys(size: int) -> _Softmax:
    """As if one hidden key had been read, so that an empty split does not divide by zero."""
    layout, full = gpu.Layout.WGMMA, functools.partial(jnp.full, dtype=jnp.float32)
    largest, total = (gpu.layout_cast(full(_ROWS, x), layout.reduce(1)) for x in (_HIDDEN, 1))
    return _Softmax(gpu.layout_cast(full((_ROWS, size), 0), layout), largest, total)


def _with_keys(so_far: _Softmax, scores: Array, values: Ref) -> _Softmax:
    """One step of the online softmax."""
    largest = jnp.maximum(so_far.largest, scores.max(1))
    fade = jnp.exp2(so_far.largest - largest)
    weights = jnp.exp2(scores - _along_rows(largest, _KEYS))
    earlier = so_far.weighted * _along_rows(fade, values.shape[1])
    weighted = earlier + _product(weights.astype(values.dtype), values)
    return _Softmax(weighted, largest, so_far.total * fade + weights.sum(1))


def _product(left: Ref, right: Ref) -> Array:
    def into(sums: Ref) -> Array:
        gpu.wgmma(sums, left, right)
        return sums[...]

    return pl.run_scoped(into, gpu.ACC((_ROWS, right.shape[1]), jnp.float32))


def _along_rows(column: Array, width: int) -> Array:
    """Each row's value in every column. Mosaic has no layout for an axis of one."""
    return lax.broadcast_in_dim(column, (_ROWS, width), [0])
