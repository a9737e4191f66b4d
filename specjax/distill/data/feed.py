"""The order in which a run meets its data. A `Position` is all that resuming it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np

from specjax.distill.data import responses
from specjax.distill.data.corpus import Corpus
from specjax.distill.data.packing import Batch, arrange, pack
from specjax.distill.data.shard import Sample, Shard, read_shard, write_shard
from specjax.models import Model


@dataclass
class Position:
    """A visit is one pass over one shard. Its number and the seed are the key to its noise."""

    visit: int = -1
    shard: int | None = None
    """The corpus's shard, or None for one that the draft wrote."""
    row: int = 0
    uses: list[int] = field(default_factory=list)
    """How often each of the corpus's shards was visited."""


class Feed:
    def __init__(self, corpus: Corpus, shards: int, position: Position, folder: Path) -> None:
        """Visits the corpus's first `shards` shards, and keeps the draft's own in `folder`."""
        self.position, self._corpus, self._folder = position, corpus, folder
        self._settings = corpus.settings
        position.uses += [0] * (shards - len(position.uses))
        # Only the draft of that time could write its responses again, so without them, move on.
        begun = position.shard is not None or corpus.hosts.first(self._own_path().exists)
        self._rows = self._arrange() if begun else []

    def next(self, draft: Callable[[], Model]) -> Batch:
        """One update's rows, as [accumulate, batch_size, ...]. `draft` gives the draft as it is."""
        settings, rows = self._settings, []
        for _ in range(settings.rows):
            if self.position.row >= len(self._rows):
                self._move_on(draft)
            rows.append([self._corpus.scored(sample) for sample in self._rows[self.position.row]])
            self.position.row += 1
        shape = settings.accumulate, settings.batch_size
        batch = pack(rows, settings.sequence_length)
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), batch)

    def forget_the_past(self) -> None:
        """Once this position is saved, the draft's earlier shards are not needed again."""
        for path in self._folder.glob("*.safetensors"):
            if path != self._own_path():
                path.unlink()

    def _move_on(self, draft: Callable[[], Model]) -> None:
        position, data = self.position, self._settings.data
        position.visit, position.row = position.visit + 1, 0
        if data == "draft" or (data == "mix" and position.visit % 2):
            position.shard = None
            samples = responses.respond(
                draft(),
                self._corpus.prompts(position.visit),
                self._settings,
                seed=int(self._noise(purpose=0).integers(2**63)),
                stop_tokens=self._corpus.target.stop_tokens,
            )
            self._corpus.hosts.first(write_shard, self._own_path(), Shard(samples, 0.0))
        else:
            uses = np.array(position.uses)
            position.shard = int(self._noise(purpose=0).choice(np.flatnonzero(uses == uses.min())))
            position.uses[position.shard] += 1
        self._rows = self._arrange()

    def _arrange(self) -> list[list[Sample]]:
        if (number := self.position.shard) is None:
            shard = self._corpus.hosts.first(read_shard, self._own_path())
        else:
            shard = self._corpus.shard(number)
        order = self._noise(purpose=1).permutation(len(shard.samples))
        return arrange((shard.samples[i] for i in order), self._settings.sequence_length)

    def _noise(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, self.position.visit, purpose])

    def _own_path(self) -> Path:
        return self._folder / f"{self.position.visit:06}.safetensors"
