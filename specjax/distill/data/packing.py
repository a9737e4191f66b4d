"""Samples packed into rows of one length."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Bool, Float, Int

from specjax.distill.data.shard import Sample
from specjax.mesh import AXES, ways
from specjax.placement import Placement


class Batch(NamedTuple):
    """`response` and the `top` fields describe the token that follows each position."""

    tokens: Int[Any, "*rows length"]
    positions: Int[Any, "*rows length"]
    segments: Int[Any, "*rows length"]
    response: Bool[Any, "*rows length"]
    top_tokens: Int[Any, "*rows length top"]
    top_logprobs: Float[Any, "*rows length top"]
    features: Float[Any, "*rows length layers width"] | None = None


def deal(mesh: Mesh | None, batch: Batch) -> Batch:
    """Gives each device its rows. Empty ones, which count for nothing, make up the number."""
    if mesh is None:
        return batch
    axis = batch.tokens.ndim - 2
    extra = -batch.tokens.shape[axis] % ways(mesh, "rows")
    padded = jax.tree.map(
        lambda x: np.pad(x, [(0, extra * (i == axis)) for i in range(x.ndim)]), batch
    )
    rows = PartitionSpec(*[None] * axis, AXES["rows"])
    return Placement.on(mesh).put(padded, jax.tree.map(lambda _: rows, batch))


def arrange(samples: Iterable[Sample], length: int) -> list[list[Sample]]:
    """Puts each sample in the first row with room. A sample's last token is never an input."""
    rows: list[list[Sample]] = []
    free: list[int] = []
    for sample in samples:
        size = len(sample.tokens) - 1
        row = next((i for i, room in enumerate(free) if room >= size), len(rows))
        if row == len(rows):
            rows.append([])
            free.append(length)
        rows[row].append(sample)
        free[row] -= size
    return rows


def pack(rows: Sequence[Sequence[Sample]], length: int) -> Batch:
    """The arrays of rows of scored samples."""
    first: Any = next(sample for row in rows for sample in row)
    shape, top, like = (len(rows), length), first.scores.tokens.shape[1], first.features
    batch = Batch(
        tokens=np.zeros(shape, np.int32),
        positions=np.zeros(shape, np.int32),
        segments=np.full(shape, -1, np.int32),
        response=np.zeros(shape, bool),
        top_tokens=np.zeros((*shape, top), np.int32),
        top_logprobs=np.zeros((*shape, top), np.float32),
        features=None if like is None else np.zeros((*shape, *like.shape[1:]), like.dtype),
    )
    for row, samples in enumerate(rows):
        begin = 0
        for segment, (tokens, start, scores, features) in enumerate(samples):
            assert scores is not None
            end = begin + len(tokens) - 1
            inputs, scored = np.s_[row, begin:end], np.s_[row, begin + start - 1 : end]
            batch.tokens[inputs], batch.positions[inputs] = tokens[:-1], np.arange(end - begin)
            batch.segments[inputs], batch.response[scored] = segment, True
            batch.top_tokens[scored], batch.top_logprobs[scored] = scores
            if batch.features is not None:
                batch.features[inputs] = features
            begin = end
    return batch
