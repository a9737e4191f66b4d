"""Samples packed into rows of one length."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree
from numpy.typing import DTypeLike

from specjax.distill.data.shard import Sample
from specjax.ops import Segments


class Batch(NamedTuple):
    """Packed rows. `response` and the `top` fields describe the token after each position."""

    tokens: Int[Array, "*rows length"]
    positions: Int[Array, "*rows length"]
    """Each token's place in its own sample."""
    segments: Int[Array, "*rows length"]
    """Which of the row's samples each token is of, -1 for padding, or `Segments.SHARED`."""
    response: Bool[Array, "*rows length"]
    top_tokens: Int[Array, "*rows length top"]
    top_logprobs: Float[Array, "*rows length top"]
    features: Float[Array, "*rows length layers width"] | None = None
    """The target's hidden states, for a head."""
    draws: Float[Array, "*rows length"] | None = None
    """In training, a new random number for each position, by which anchors are chosen."""

    def for_update(self, shape: tuple[int, int], rng: np.random.Generator) -> "Batch":
        """With its draws, and its rows as [accumulate, batch_size]."""
        drawn = self._replace(draws=rng.random(self.tokens.shape, np.float32))  # type: ignore[arg-type]
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), drawn)


def assign_rows(samples: Iterable[Sample], length: int, share: bool = False) -> list[list[Sample]]:
    """Puts each sample in the first row with room, the longest first, which leaves least padding.

    A sample's last token is never an input. With `share`, a row holds their opening only once.
    """
    ordered = sorted(samples, key=lambda sample: -len(sample.tokens))
    shared = _opening(ordered) if share else 0
    rows: list[list[Sample]] = []
    free: list[int] = []
    for sample in ordered:
        size = len(sample.tokens) - 1 - shared
        row = next((i for i, room in enumerate(free) if room >= size), len(rows))
        if row == len(rows):
            rows.append([])
            free.append(length - shared)
        rows[row].append(sample)
        free[row] -= size
    return rows


def _opening(samples: Sequence[Sample]) -> int:
    """How many first tokens they all have, of those that no response token follows."""
    size = min((sample.start - 1 for sample in samples), default=0)
    openings = np.array([sample.tokens[:size] for sample in samples])
    return int(np.cumprod((openings == openings[:1]).all(0)).sum()) if size else 0


def pack(rows: Sequence[Sequence[Sample]], length: int, share: bool = False) -> Batch:
    """The arrays of rows of scored samples, from `assign_rows` with the same `share`."""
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
        begin = shared = _opening(samples) if share else 0
        if shared:
            batch.tokens[row, :shared] = samples[0].tokens[:shared]
            batch.positions[row, :shared] = np.arange(shared)
            batch.segments[row, :shared] = Segments.SHARED
        for segment, (tokens, start, scores, features) in enumerate(samples):
            assert scores is not None
            end = begin + len(tokens) - 1 - shared
            inputs, scored = np.s_[row, begin:end], np.s_[row, begin + start - 1 - shared : end]
            batch.tokens[inputs] = tokens[shared:-1]
            batch.positions[inputs] = np.arange(shared, len(tokens) - 1)
            batch.segments[inputs], batch.response[scored] = segment, True
            batch.top_tokens[scored], batch.top_logprobs[scored] = scores
            if batch.features is not None:
                batch.features[inputs] = features
            begin = end
    return batch
