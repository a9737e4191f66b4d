"""A few dozen scored responses, and their file."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from specjax.errors import StorageError
from specjax.files import check_version, replacing

FORMAT_VERSION = 1


class Scores(NamedTuple):
    """The target's likeliest tokens for each response token, at the run's temperature."""

    tokens: np.ndarray
    logprobs: np.ndarray


class Sample(NamedTuple):
    tokens: np.ndarray
    start: int
    """Where the prompt ends and the response begins."""
    scores: Scores | None = None
    features: np.ndarray | None = None
    """For a head: the target's states at all tokens but the last, [tokens, layers, width]."""


class Shard(NamedTuple):
    samples: list[Sample]
    seconds: float
    """What it took to make."""

    @property
    def tokens(self) -> int:
        return sum(len(sample.tokens) for sample in self.samples)


def write_shard(path: Path, shard: Shard) -> None:
    samples = shard.samples
    arrays = {
        "tokens": np.concatenate([sample.tokens for sample in samples]).astype(np.int32),
        "lengths": np.array([len(sample.tokens) for sample in samples], np.int32),
        "starts": np.array([sample.start for sample in samples], np.int32),
    }
    if scores := [sample.scores for sample in samples if sample.scores]:
        arrays["top_tokens"], arrays["top_logprobs"] = map(
            np.concatenate, zip(*scores, strict=True)
        )
    if features := [sample.features for sample in samples if sample.features is not None]:
        arrays["features"] = np.concatenate(features)
    with replacing(path) as temporary:
        metadata = {"version": str(FORMAT_VERSION), "seconds": repr(shard.seconds)}
        temporary.write_bytes(save(arrays, metadata))


def read_shard(path: Path) -> Shard:
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            check_version(path, metadata.get("version"), FORMAT_VERSION)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return Shard(_samples(arrays), float(metadata["seconds"]))
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise StorageError(
            f"{path} is damaged ({error}). Delete it and run the command again."
        ) from error


def _samples(arrays: dict[str, np.ndarray]) -> list[Sample]:
    def split(name: str, lengths: np.ndarray) -> list[np.ndarray]:
        if len(arrays[name]) != lengths.sum() or lengths.min() < 1:
            raise ValueError(f"{name} does not match the lengths")
        return np.split(arrays[name], np.cumsum(lengths)[:-1])

    lengths, starts = arrays["lengths"], arrays["starts"]
    samples = list(map(Sample, split("tokens", lengths), starts.tolist()))
    if "features" in arrays:
        features = zip(samples, split("features", lengths - 1), strict=True)
        samples = [sample._replace(features=x) for sample, x in features]
    if "top_tokens" not in arrays:
        return samples
    scores = map(Scores, *(split(n, lengths - starts) for n in ("top_tokens", "top_logprobs")))
    return [sample._replace(scores=s) for sample, s in zip(samples, scores, strict=True)]
