"""Samples packed into rows of one length."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree
from numpy.typing import DTypeLike

from specjax.distill.data.shard import Sample


class Batch(NamedTuple):
    """Packed rows. `response` and the `top` fields describe the token after each position."""

    tokens: Int[Array, "*rows length"]
    positions: Int[Array, "*rows length"]
    """Each token's place in its own sample."""
    segments: Int[Array, "*rows length"]
    """Which of the row's samples each token is of, or -1 for padding."""
    response: Bool[Array, "*rows length"]
    top_tokens: Int[Array, "*rows length top"]
    top_logprobs: Float[Array, "*rows length top"]
    features: Float[Array, "*rows length layers width"] | None = None
    """The target's hidden states, for a head."""


def assign_rows(samples: Iterable[Sample], length: int) -> list[list[Sample]]:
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
    first = next(sample for row in rows for sample in row)
    assert first.scores is not None
    top, like = first.scores.tokens.shape[1], first.features

    def blank(dtype: DTypeLike, *inner: int) -> PyTree:
        return np.zeros((len(rows), length, *inner), dtype)

    batch = Batch(
        tokens=blank(np.int32),
        positions=blank(np.int32),
        segments=blank(np.int32) - 1,
        response=blank(bool),
        top_tokens=blank(np.int32, top),
        top_logprobs=blank(np.float32, top),
        features=None if like is None else blank(like.dtype, *like.shape[1:]),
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
