"""The target's work, in shards that are made once and cached for every epoch and run."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from specjax.distill.data import responses
from specjax.distill.data.prompts import UserPrompts, write_prompts
from specjax.distill.data.recording import Recorder
from specjax.distill.data.shard import FORMAT_VERSION, Sample, Shard
from specjax.distill.settings import Settings
from specjax.distill.store import Store
from specjax.generation.cache import RowCache
from specjax.models import Pretrained

HELD_OUT = -1
"""The number of the held-out shard."""
_SPECULATION = {"verifier": "coupled", "num_draft": 3}
"""With these, the text depends on no clock and no draft, so that runs can share it. A large batch
soon makes more drafts cost more than they save."""


@dataclass
class Corpus:
    """A shard depends on its number, the target and the prompts, but not on the run's seed.

    Once the cache is full, new shards keep only their text, and are scored at each use.
    """

    target: Pretrained
    fingerprint: str
    """The target's."""
    given: UserPrompts | None
    settings: Settings
    store: Store
    layers: tuple[int, ...] = ()
    """The target's hidden states that are kept with each sample, for a head."""
    draft: Pretrained | None = None
    """It speeds up the writing. The text has the target's distribution with or without it."""
    _rows: RowCache = field(default_factory=RowCache)

    @property
    def folder(self) -> Path:
        """Its name is a digest of all that decides the shards. Stored caches rely on the order."""
        given, settings = self.given, self.settings
        sizes = "sequence_length", "max_new_tokens", "held_out", "shard_size", "top"
        key = [FORMAT_VERSION, self.fingerprint, given and given.digest, settings.data == "text"]
        key += [float(settings.temperature), *(getattr(settings, n) for n in sizes), *self.layers]
        chat = settings.template_args, settings.allow_special
        key += chat if any(chat) and given is None else ()  # given prompts are rendered already
        key += ["speculated"] if settings.speculate else ()  # its verifier draws another sample
        return self.store.cache / hashlib.sha256(repr(key).encode()).hexdigest()[:16]

    @property
    def most_shards(self) -> float:
        """How many different shards there are. Only sampling gives new responses to old prompts."""
        if self.given is None or (self.settings.temperature and self.settings.data != "text"):
            return math.inf
        return math.ceil(len(self.given.training) / self.settings.shard_size)

    def held_out(self) -> Shard:
        """The target's own responses to prompts that are never trained on."""
        return self.shard(HELD_OUT)

    def shard(self, number: int) -> Shard:
        """Reads a shard or makes it. One that has only its text is scored if there is now room."""
        start, path = perf_counter(), self.path(number)
        if (stored := self.store.cached(path)) and stored.is_scored:
            return stored
        shard = stored or Shard(self._write(number), 0.0)
        fits = self.store.cache_has_room(path, self._size(shard))
        if stored and not fits:
            return stored
        texts = [Sample(sample.tokens, sample.start) for sample in shard.samples]
        samples = self.scored(shard.samples) if fits else texts
        return self.store.save_to_cache(path, samples, shard.seconds or perf_counter() - start)

    def path(self, number: int) -> Path:
        name = "held-out" if number == HELD_OUT else f"{number:06}"
        return self.folder / f"{name}.safetensors"

    def prompts(self, number: int) -> list[np.ndarray]:
        """The prompts of a shard. Odd seeds write prompts, and even ones responses."""
        given, settings, seed = self.given, self.settings, 2 * number + 3
        if given and number == HELD_OUT:
            return given.held_out
        if given:
            return [sample.tokens for sample in self._entries(number)]
        count = settings.held_out if number == HELD_OUT else settings.shard_size
        with self.store.stages("writing prompts"):
            new = write_prompts(self.target, count, settings, **self._decoding(seed))
        if number == HELD_OUT:
            return new
        held = {sample.prompt.tobytes() for sample in self.held_out().samples}
        return [prompt for prompt in new if prompt.tobytes() not in held] or new

    def scored(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples with all that training needs of the target."""
        with self.store.stages("scoring"):
            return responses.score(self.target, samples, self.settings, self.layers)

    def expected_size(self, wanted: float, unit: str) -> float:
        """The bytes that the cache will take for so many "tokens" or "seconds" of shards.

        It is judged by the held-out shard, except that given text is only scored, which is faster.
        """
        held_out = self.held_out()
        like = self.shard(0) if self.settings.data == "text" else held_out
        each = self._size(like) * self.settings.shard_size / len(like.samples)
        needed = max(each, self._size(like) * wanted / getattr(like, unit))
        total = self._size(held_out) + min(needed, each * self.most_shards)
        return min(total, self.store.cache_limit)

    @property
    def recording(self) -> dict[str, Any]:
        """The options under which writing also keeps the hidden states, if it does.

        Only the CPU kernels give the bits that scoring would. An accelerator scores soon anyway.
        """
        if not self.layers or self.target.backend == "jax":
            return {}
        return {"draft": Recorder(self.layers, self.target.config.width), "num_draft": 0}

    def free_decoder(self) -> None:
        """Gives back the memory of the rows that writing keeps for their shared prefixes."""
        self._rows = RowCache()

    def _size(self, shard: Shard) -> int:
        """The bytes of a scored shard. Ids and logprobs take four each, and states two a value."""
        scored = sum(len(sample.tokens) - sample.start for sample in shard.samples)
        features = 2 * len(self.layers) * self.target.config.width
        return (4 + features) * shard.tokens + 8 * self.settings.top * scored

    def _entries(self, number: int) -> list[Sample]:
        """A shard's part of the user's entries. They wrap around, except in a single pass."""
        assert self.given is not None
        size, entries = self.settings.shard_size, self.given.training
        places = range(number * size, (number + 1) * size)
        once = number < self.most_shards < math.inf
        return [entries[i % len(entries)] for i in places if i < len(entries) or not once]

    def _write(self, number: int) -> list[Sample]:
        if self.settings.data == "text" and number != HELD_OUT:
            return self._entries(number)
        prompts, options = self.prompts(number), self._decoding(2 * number + 2)
        with self.store.stages("writing responses"):
            return responses.respond(self.target, prompts, self.settings, **options)

    def _decoding(self, seed: int) -> dict[str, Any]:
        """Prompts are written with the responses' options, so that one program serves both.

        Only the CPU kernels give the same bits whatever a row has cached, which resuming needs.
        """
        cache = None if self.target.backend == "jax" else self._rows
        options = {"seed": seed, "top_logprobs": self.settings.top, "cache": cache}
        return options | ({"draft": self.draft, **_SPECULATION} if self.draft else self.recording)
