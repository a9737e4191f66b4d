"""Which tokens each row's caches hold, and so which row a new prompt should start from.

The rows of the batch are the whole store of prefixes, so sharing them takes no further memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.decode import State
from specjax.placement import fetch

LEAST_GAIN = 16
"""A copy from another row must save reading this many tokens, unless it saves the whole prompt."""


class Start(NamedTuple):
    """A prompt goes into `row`, after `length` tokens that come from the caches of `source`."""

    row: int
    source: int
    length: int


class Prefixes:
    """Mirrors the caches on the host. A row that has ended keeps its text until it is reused."""

    def __init__(self, rows: int, state: State | None = None) -> None:
        self._held = dict.fromkeys(range(rows), np.zeros(0, np.int32))
        """From the row that was written longest ago to the latest."""
        if state is not None:
            texts = fetch((state.tokens, state.lengths))
            for row, (tokens, length) in enumerate(zip(*texts, strict=True)):
                self.hold(row, tokens[:length])

    def hold(self, row: int, tokens: np.ndarray) -> None:
        """Records a row's text. Its last token is not in the caches, since it opens a round."""
        del self._held[row]
        self._held[row] = tokens[:-1].copy()

    def start(self, prompt: np.ndarray, idle: Sequence[int], earliest: np.ndarray) -> Start:
        """Chooses among the idle rows, and spares those that hold much else than the prefix.

        A row's caches cannot go back to a length below its `earliest`, except to 0.
        """
        shared = {row: shared_length(held, prompt[:-1]) for row, held in self._held.items()}
        shared = {row: length * int(length >= earliest[row]) for row, length in shared.items()}
        source = max(shared, key=lambda row: (shared[row], row in idle))
        oldest = next(row for row in self._held if row in idle)
        row = source if source in idle and 2 * shared[source] > len(self._held[source]) else oldest
        gain = shared[source] - shared[row]
        is_worth_copying = gain >= LEAST_GAIN or (gain and shared[source] == len(prompt) - 1)
        return (
            Start(row, source, shared[source]) if is_worth_copying else Start(row, row, shared[row])
        )


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    size = min(len(one), len(other))
    differing = np.flatnonzero(one[:size] != other[:size])
    return int(differing[0]) if len(differing) else size
