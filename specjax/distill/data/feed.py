"""The order in which a run meets its data. A `DataPosition` is all that resuming it needs."""

from collections.abc import Callable

import numpy as np

from specjax.distill.checkpoints import DataPosition
from specjax.distill.data import responses
from specjax.distill.data.corpus import Corpus
from specjax.distill.data.packing import Batch, assign_rows, pack
from specjax.distill.data.shard import Sample
from specjax.models import Model

_CHOOSING, _SHUFFLING, _ANCHORING = range(3)
"""A visit's random streams: for its shard or the draft's responses, their order, and the draws."""


class Feed:
    """Visits a corpus's first `shards` shards, or the draft's own, and moves `position` along."""

    def __init__(
        self, corpus: Corpus, shards: int, position: DataPosition, share: bool = False
    ) -> None:
        """With `share`, a row holds its samples' common opening only once."""
        self._share = share
        self.position, self._corpus, self._settings = position, corpus, corpus.settings
        position.uses += [0] * (shards - len(position.uses))
        self._rows = self._rows_of_visit()

    def next(self, draft: Callable[[], Model]) -> Batch:
        """One update's rows, as [accumulate, batch_size, ...]. `draft` gives the draft as it is."""
        settings, rows = self._settings, []
        for _ in range(settings.rows):
            if self.position.row >= len(self._rows):
                self._next_visit(draft)
            rows.append(self._rows[self.position.row])
            self.position.row += 1
        shape = settings.accumulate, settings.batch_size
        scored = iter(self._corpus.scored([sample for row in rows for sample in row]))
        batch = pack(
            [[next(scored) for _ in row] for row in rows], settings.sequence_length, self._share
        )
        return batch.for_update(shape, self._rng(_ANCHORING, self.position.row))

    def _next_visit(self, draft: Callable[[], Model]) -> None:
        corpus, position, data = self._corpus, self.position, self._settings.data
        position.visit, position.row, position.shard = position.visit + 1, 0, None
        rng, uses = self._rng(_CHOOSING), np.array(position.uses)
        if data == "draft" or (data == "mix" and position.visit % 2):
            options = {"seed": int(rng.integers(2**63)), "stop_tokens": corpus.target.stop_tokens}
            prompts = corpus.prompts(position.visit)
            with corpus.store.stages("writing responses"):
                samples = responses.respond(draft(), prompts, self._settings, **options)
            corpus.store.save_responses(position.visit, samples)
        else:
            position.shard = int(rng.choice(np.flatnonzero(uses == uses.min())))
            position.uses[position.shard] += 1
        self._rows = self._rows_of_visit()

    def _rows_of_visit(self) -> list[list[Sample]]:
        """There are none before the first visit, or if the draft's responses have been deleted.

        Only the draft of that time could write those again, so the feed then moves on.
        """
        corpus, visit, number = self._corpus, self.position.visit, self.position.shard
        samples = corpus.store.responses(visit) if number is None else corpus.shard(number).samples
        rows = assign_rows(samples, self._settings.sequence_length, self._share)
        return [rows[i] for i in self._rng(_SHUFFLING).permutation(len(rows))] if rows else []

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, self.position.visit, *stream])
