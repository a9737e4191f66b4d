"""The target's work, in shards that are made once and cached for every epoch and run."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np

from specjax.distill.data import prompts, responses
from specjax.distill.data.shard import FORMAT_VERSION, Sample, Shard, read_shard, write_shard
from specjax.distill.settings import Settings
from specjax.hosts import Hosts
from specjax.models import Pretrained


class Corpus:
    """A shard depends on its number, the target and the prompts, but not on the run's seed."""

    def __init__(
        self,
        target: Pretrained,
        target_digest: str,
        given: prompts.Given | None,
        settings: Settings,
        cache: Path,
        limit: float,
        layers: tuple[int, ...] = (),
    ) -> None:
        """Once the folder holds `limit` bytes, shards keep only their text. `layers` are the
        hidden states that a head reads."""
        self.target, self.settings, self.limit, self._given = target, settings, limit, given
        self.hosts, self.layers = Hosts.of(target.mesh), layers
        sizes = "sequence_length", "max_new_tokens", "held_out", "shard_size", "top"
        identity = [FORMAT_VERSION, target_digest, given and given.digest, settings.data == "text"]
        identity += [float(settings.temperature), *(getattr(settings, name) for name in sizes)]
        identity += layers
        self.folder = cache / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    @property
    def most_shards(self) -> float:
        """Sampling makes new responses to old prompts; given text and greedy decoding do not."""
        if self._given is None or (self.settings.temperature and self.settings.data != "text"):
            return math.inf
        return math.ceil(len(self._given.training) / self.settings.shard_size)

    def held_out(self) -> Shard:
        """The target's own responses to prompts that are never trained on."""

        def make() -> list[Sample]:
            if self._given:
                return self._respond(self._given.held_out, seed=0)
            invented = prompts.invent(self.target, self.settings.held_out, self.settings, seed=1)
            return self._respond(invented, seed=0)

        return self._cached("held-out", make)

    def shard(self, number: int) -> Shard:
        def make() -> list[Sample]:
            if self.settings.data == "text":
                return self._entries(number)
            return self._respond(self.prompts(number), seed=2 * number + 2)

        return self._cached(f"{number:06}", make)

    def has(self, number: int) -> bool:
        return (self.folder / f"{number:06}.safetensors").exists()

    def size(self, shard: Shard) -> int:
        """Bytes in its file with its scores, but for the header."""
        scored = sum(len(sample.tokens) - sample.start for sample in shard.samples)
        features = 2 * len(self.layers) * self.target.config.width
        return (4 + features) * shard.tokens + 8 * self.settings.top * scored

    def prompts(self, number: int) -> list[np.ndarray]:
        """Those of a shard."""
        if self._given:
            return [sample.tokens for sample in self._entries(number)]
        new = prompts.invent(self.target, self.settings.shard_size, self.settings, 2 * number + 3)
        held = {sample.tokens[: sample.start].tobytes() for sample in self.held_out().samples}
        return [prompt for prompt in new if prompt.tobytes() not in held] or new

    def scored(self, sample: Sample) -> Sample:
        return responses.score(self.target, sample, self.settings, self.layers)

    def _entries(self, number: int) -> list[Sample]:
        assert self._given is not None
        size, entries = self.settings.shard_size, self._given.training
        places = range(number * size, (number + 1) * size)
        once = self.most_shards < math.inf and number < self.most_shards
        return [entries[i % len(entries)] for i in places if i < len(entries) or not once]

    def _respond(self, asked: list[np.ndarray], seed: int) -> list[Sample]:
        top = self.settings.top
        return responses.respond(self.target, asked, self.settings, seed=seed, top_logprobs=top)

    def _stored(self, path: Path) -> bool:
        """Hosts may have a cache each, and a shard counts only if all have the same one."""

        def contents() -> tuple[bool, bytes]:
            samples = read_shard(path).samples
            text = hashlib.sha256(b"".join(sample.tokens.tobytes() for sample in samples))
            return samples[0].scores is None, text.digest()

        everywhere = all(self.hosts.each(path.exists))
        return everywhere and (not self.hosts.several or len(set(self.hosts.each(contents))) == 1)

    def _cached(self, name: str, make: Callable[[], list[Sample]]) -> Shard:
        path, start = self.folder / f"{name}.safetensors", perf_counter()
        stored = self._stored(path)
        shard = read_shard(path) if stored else Shard(make(), 0.0)
        if stored and shard.samples[0].scores is not None:
            return shard
        used = sum(f.stat().st_size for f in self.folder.glob("*.safetensors") if f != path)
        fits = self.hosts.first(lambda: used + self.size(shard) <= self.limit)
        if stored and not fits:
            return shard
        samples = [self.scored(s) if fits else s._replace(scores=None) for s in shard.samples]
        seconds = self.hosts.first(lambda: shard.seconds or perf_counter() - start)
        self.hosts.each(write_shard, path, Shard(samples, seconds))
        return read_shard(path)
