"""A few dozen scored responses, and the arrays that they are stored as."""

from typing import NamedTuple

import numpy as np

FORMAT_VERSION = 1


class Scores(NamedTuple):
    """The target's likeliest tokens for each response token, at the run's temperature."""

    tokens: np.ndarray
    logprobs: np.ndarray


class Sample(NamedTuple):
    """A prompt followed by its response."""

    tokens: np.ndarray
    start: int
    """Where the prompt ends and the response begins."""
    scores: Scores | None = None
    features: np.ndarray | None = None
    """For a head: the target's states at all tokens but the last, [tokens, layers, width]."""

    @property
    def prompt(self) -> np.ndarray:
        return self.tokens[: self.start]


class Shard(NamedTuple):
    samples: list[Sample]
    seconds: float
    """The time that it took to make."""

    @property
    def is_scored(self) -> bool:
        return self.samples[0].scores is not None

    @property
    def tokens(self) -> int:
        return sum(len(sample.tokens) for sample in self.samples)


def to_arrays(samples: list[Sample]) -> dict[str, np.ndarray]:
    arrays = {
        "tokens": np.concatenate([sample.tokens for sample in samples]).astype(np.int32),
        "lengths": np.array([len(sample.tokens) for sample in samples], np.int32),
        "starts": np.array([sample.start for sample in samples], np.int32),
    }
    if scores := [sample.scores for sample in samples if sample.scores]:
        arrays["top_tokens"] = np.concatenate([each.tokens for each in scores])
        arrays["top_logprobs"] = np.concatenate([each.logprobs for each in scores])
    if features := [sample.features for sample in samples if sample.features is not None]:
        arrays["features"] = np.concatenate(features)
    return arrays


def from_arrays(arrays: dict[str, np.ndarray]) -> list[Sample]:
    """Raises KeyError or ValueError if they are not what `to_arrays` makes."""

    def split(name: str, lengths: np.ndarray) -> list[np.ndarray]:
        if len(arrays[name]) != lengths.sum() or lengths.min() < 1:
            raise ValueError(f"{name} does not match the lengths")
        return np.split(arrays[name], np.cumsum(lengths)[:-1])

    lengths, starts = arrays["lengths"], arrays["starts"]
    absent = [None] * len(lengths)
    top = (split(name, lengths - starts) for name in ("top_tokens", "top_logprobs"))
    scores = map(Scores, *top) if "top_tokens" in arrays else absent
    features = split("features", lengths - 1) if "features" in arrays else absent
    return list(map(Sample, split("tokens", lengths), starts.tolist(), scores, features))
