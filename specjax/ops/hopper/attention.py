"""Flash-Decoding (Dao et al., 2023) for the few masked queries of a round.

The queries that share a head of keys are the rows of one product. A row's tiles of keys are dealt
out in turn among some splits, so that a short row is spread as evenly as a long one. A second
kernel weights each split's result by its share of the softmax's sum.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Bool, Float, Int

from specjax.ops.hopper.launch import (
    PROGRAMS,
    ROWS,
    THREADS,
    Ref,
    aligned,
    along_rows,
    launch,
    tiled,
)

_KEYS, _STAGES = 64, 2
"""A tile's keys, and the tiles in flight. They leave room for the next product's shared memory."""
_MOST_SPLITS = 16
"""The merge loads every split at once, and has registers for this many."""
_PROGRAMS = PROGRAMS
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


def attend(
    scale: float,
    queries: Float[Array, "batch tokens heads size"],
    keys: Float[Array, "batch capacity kv_heads size"],
    values: Float[Array, "batch capacity kv_heads size"],
    lengths: Int[Array, " batch"],
    mask: Bool[Array, "#batch 1 tokens capacity"] | None,
) -> Float[Array, "batch tokens width"]:
    """As `flash_attention`, but in float32 and with the heads side by side."""
    (batch, tokens, heads, size), (capacity, kv_heads) = queries.shape, keys.shape[1:3]
    group, dtype = heads // kv_heads, queries.dtype
    seen = jnp.arange(capacity)[None, None] < lengths[:, None, None]
    seen = jnp.broadcast_to(seen if mask is None else seen & mask[:, 0], (batch, tokens, capacity))
    grouped = queries.reshape(batch, tokens, kv_heads, group, size).swapaxes(1, 2)
    grouped = _in_tiles(grouped.reshape(batch * kv_heads, -1, size))
    given = _Arrays(grouped, keys, values, _in_tiles(seen.repeat(group, 1).astype(jnp.int8)))
    tiles = grouped.shape[1] // ROWS
    splits = max(1, min(_MOST_SPLITS, capacity // _KEYS, _PROGRAMS // (len(grouped) * tiles)))
    sizes = splits, len(grouped), tiles, min(ROWS, aligned(tokens * group)), size
    out = [jax.ShapeDtypeStruct(sizes, kind) for kind in (dtype, jnp.float32)]
    shared = _Arrays(
        tiled((ROWS, size), dtype),
        tiled((_STAGES, _KEYS, size), dtype),
        tiled((_STAGES, _KEYS, size), dtype),
        tiled((_STAGES, ROWS, _KEYS), jnp.int8),
    )
    barriers = gpu.Barrier(num_arrivals=3, num_barriers=_STAGES), gpu.Barrier()
    scratch = shared, tiled((ROWS, size), jnp.float32), *barriers
    grid = {"row": batch, "head": kv_heads, "part": tiles * splits}
    parts = launch("attention", functools.partial(_split, scale), out, grid, scratch)(
        given, lengths
    )
    return _merge(tokens, group * size, *(x.reshape(splits, batch, kv_heads, -1) for x in parts))


def _in_tiles(x: Array) -> Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % ROWS), (0, 0)))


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
    """One split's result, and beside each of its features the log of its softmax's sum."""
    gpu.griddepcontrol_launch_dependents()
    row, head, part = map(lax.axis_index, ("row", "head", "part"))
    (splits, _, _, kept, size), group = parts.shape, row * given.keys.shape[2] + head
    tile, split = lax.div(part, splits), lax.rem(part, splits)
    queries = pl.ds(tile * ROWS, ROWS)
    gpu.griddepcontrol_wait()
    gpu.copy_gmem_to_smem(given.queries.at[group, queries], shared.queries, queries_read)
    steps = lax.div(lengths[row] + (splits - split) * _KEYS - 1, splits * _KEYS)

    def fill(step: Array) -> None:
        stage, at = lax.rem(step, _STAGES), pl.ds((step * splits + split) * _KEYS, _KEYS)
        cached = given.keys.at[row, at, head], given.values.at[row, at, head]
        for source, ring in zip(
            (*cached, given.mask.at[row, queries, at]), shared[1:], strict=True
        ):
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
    shared.queries[...] = (weighted * along_rows(1 / total, size)).astype(parts.dtype)
    shared_logs[...] = along_rows(largest + jnp.log2(total), size)
    gpu.commit_smem()
    for source, out in (shared.queries, parts), (shared_logs, log_sums):
        gpu.copy_smem_to_gmem(source.at[:kept], out.at[split, group, tile])
    gpu.wait_smem_to_gmem(0)


def _no_keys(size: int) -> _Softmax:
    """As if one hidden key had been read, so that an empty split does not divide by zero."""
    layout, full = gpu.Layout.WGMMA, functools.partial(jnp.full, dtype=jnp.float32)
    largest, total = (gpu.layout_cast(full(ROWS, x), layout.reduce(1)) for x in (_HIDDEN, 1))
    return _Softmax(gpu.layout_cast(full((ROWS, size), 0), layout), largest, total)


def _with_keys(so_far: _Softmax, scores: Array, values: Ref) -> _Softmax:
    """One step of the online softmax."""
    largest = jnp.maximum(so_far.largest, scores.max(1))
    fade, weights = (
        jnp.exp2(so_far.largest - largest),
        jnp.exp2(scores - along_rows(largest, _KEYS)),
    )
    earlier = so_far.weighted * along_rows(fade, values.shape[1])
    weighted = earlier + _product(weights.astype(values.dtype), values)
    return _Softmax(weighted, largest, so_far.total * fade + weights.sum(1))


def _product(left: Ref, right: Ref) -> Array:
    def into(sums: Ref) -> Array:
        gpu.wgmma(sums, left, right)
        return sums[...]

    return pl.run_scoped(into, gpu.ACC((ROWS, right.shape[1]), jnp.float32))


def _merge(tokens: int, width: int, parts: Array, log_sums: Array) -> Array:
    """A program takes one token's `width` features in one group of heads, if its threads can."""
    splits, batch, kv_heads, _ = parts.shape
    if width % THREADS:
        merged = _weighted_mean(list(parts), list(log_sums))[..., : tokens * width]
        return merged.reshape(batch, kv_heads, tokens, -1).swapaxes(1, 2).reshape(batch, tokens, -1)

    def body(parts: Ref, log_sums: Ref, out: Ref) -> None:
        gpu.griddepcontrol_launch_dependents()
        row, token, head = map(lax.axis_index, ("row", "token", "head"))
        gpu.griddepcontrol_wait()
        at = row, head, pl.ds(token * width, width)
        each = ([x[split, *at] for split in range(splits)] for x in (parts, log_sums))
        out[row, token, pl.ds(head * width, width)] = _weighted_mean(*each)

    out = jax.ShapeDtypeStruct((batch, tokens, kv_heads * width), jnp.float32)
    grid = {"row": batch, "token": tokens, "head": kv_heads}
    return launch("merge", body, out, grid)(parts, log_sums)


def _weighted_mean(parts: Sequence[Array], log_weights: Sequence[Array]) -> Array:
    largest = functools.reduce(jnp.maximum, log_weights)
    weights = [jnp.exp2(x - largest) for x in log_weights]
    terms = [weight * part.astype(jnp.float32) for weight, part in zip(weights, parts, strict=True)]
    return functools.reduce(jnp.add, terms) / functools.reduce(jnp.add, weights)
