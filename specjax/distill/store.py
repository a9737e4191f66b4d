"""A run's files: its record, its log, its checkpoints, its export and the cache of data.

This is the only part of the trainer that knows of hosts. Every host calls the same methods in the
same order, and gets the same results and the same errors. The first host writes the run's folder,
which all must see. Each host writes its own shards of a checkpoint, and its own cache.
"""

import contextlib
import hashlib
import json
import math
import secrets
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save, save_file

from specjax import files
from specjax.distill import checkpoints
from specjax.distill.checkpoints import Progress
from specjax.distill.data import shard
from specjax.distill.data.shard import Sample, Shard
from specjax.distill.display import plot_curve
from specjax.distill.result import Result
from specjax.distill.step import TrainState
from specjax.distill.students.protocol import Parameters, Student
from specjax.errors import OptionError, StorageError
from specjax.placement import Placement, fetch

T = TypeVar("T")

FORMAT_VERSION = 1
RECORD, _LOG, _WEIGHTS, _LOCK = "run.json", "metrics.jsonl", "model.safetensors", ".lock"


class Export(NamedTuple):
    """The step whose weights are in the folder, and their held-out acceptance."""

    step: int
    alpha: float


class Store:
    """Making one touches no file. A run uses it within `opened`.

    Attributes:
        path: The run's folder.
        cache: The folder for the target's work, which runs share.
        cache_limit: The bytes that one corpus may take there.
        record: The contents of run.json.
        metrics: The lines of metrics.jsonl, once `rewind_log` has read them.
    """

    def __init__(self, path: Path, cache: Path, cache_limit: float, placement: Placement) -> None:
        self.path, self.cache, self.cache_limit = path, cache, cache_limit
        self.record: dict[str, Any] = {}
        self.metrics: list[dict[str, Any]] = []
        self._hosts, self._responses = placement.hosts, path / "training/responses"
        self._checkpoints = path.resolve() / "training/checkpoints"

    @contextlib.contextmanager
    def opened(self, started: float) -> Iterator[Self]:
        """Locks a folder that is new, empty or a run's. The clock counts from `started`."""
        with self._hosts.entering(_locked(self.path)):
            if self._hosts.several:
                self._require_shared()
            self.record = self._hosts.first(_read_record, self.path / RECORD)
            self._origin = started - self.record["seconds"]
            yield self

    @property
    def seconds(self) -> float:
        """The time spent on the run over all its starts, by this host's clock."""
        return perf_counter() - self._origin

    @property
    def silent(self) -> bool:
        """Whether this host leaves the messages to another."""
        return self._hosts.index > 0

    @property
    def evaluations(self) -> dict[int, dict[str, Any]]:
        """The log's lines of held-out figures, by their step."""
        return {line["step"]: line for line in self.metrics if "held_out_alpha" in line}

    def agreed(self, value: T) -> T:
        """The first host's value. Whatever depends on a clock must pass through here."""
        return self._hosts.first(lambda: value)

    def on_any_host(self, flag: bool) -> bool:
        return any(self._hosts.each(bool, flag))

    def claim(self, what: str, settings: Mapping[str, object], budget: object = None) -> None:
        """Refuses settings other than those that the run began with, or than another host's.

        The budget may change between starts, but the hosts must agree on it too.
        """
        self._hosts.require_alike(what, lambda: (settings, budget))
        stored = self.record["settings"]
        changed = [name for name, value in settings.items() if stored.get(name, value) != value]
        if changed:
            details = "; ".join(f"{n} was {stored[n]!r}, now {settings[n]!r}" for n in changed)
            raise OptionError(
                f"{self.path} holds a run with other settings: {details}. Give the same ones to "
                "resume it, or choose another folder."
            )
        stored.update(settings)

    def save_record(self, **facts: object) -> None:
        """Writes run.json, with these facts and the time spent so far."""
        self.record |= self.agreed(facts | {"seconds": self.seconds})
        self._hosts.first(files.write_json, self.path / RECORD, self.record)

    def save_card(self, text: str) -> None:
        self._hosts.first(files.write_text, self.path / "README.md", text)

    def save_plot(self) -> None:
        self._hosts.first(plot_curve, self.path / "curve.png", self.metrics)

    def log(self, **values: object) -> None:
        line = {"version": FORMAT_VERSION, **values, "seconds": round(self.seconds, 1)}
        self.metrics.append(line)
        self._hosts.first(_append_line, self.path / _LOG, json.dumps(line))

    def rewind_log(self, step: int) -> None:
        """Reads the log, and drops its lines after a step. Those steps will be taken again."""
        self.metrics = self._hosts.first(_rewind_log, self.path / _LOG, step)

    def saved_step(self) -> int | None:
        """The step of the latest checkpoint, if there is one."""
        return self._hosts.first(checkpoints.latest, self._checkpoints)

    def save_checkpoint(self, state: TrainState, progress: Progress) -> None:
        """Also deletes the draft's responses of earlier visits, which are not needed again."""
        if self.saved_step() != progress.step:
            self._hosts.first(checkpoints.make_room, self._checkpoints, state)
            checkpoints.save(self._checkpoints, state, progress)
        self.save_record()
        self._hosts.first(_delete_others, self._responses_path(progress.position.visit))

    def restore(self, step: int, shapes: TrainState) -> tuple[TrainState, Progress]:
        return checkpoints.restore(self._checkpoints, step, shapes)

    def exported(self) -> Export | None:
        return self._hosts.first(_read_export, self.path / _WEIGHTS)

    def export(self, student: Student, parameters: Parameters, export: Export) -> None:
        whole = fetch(parameters) if self._hosts.several else parameters
        self._hosts.first(_write_export, self.path, student, whole, export)

    def responses(self, visit: int) -> list[Sample]:
        """What the draft wrote for a visit. It is empty if the file is gone."""
        path = self._responses_path(visit)
        return self._hosts.first(lambda: _read_shard(path).samples if path.exists() else [])

    def save_responses(self, visit: int, samples: list[Sample]) -> None:
        self._hosts.first(_write_shard, self._responses_path(visit), samples)

    def cached(self, path: Path) -> Shard | None:
        """A shard of the cache. It counts only if every host has the same one."""
        if not all(self._hosts.each(path.exists)):
            return None
        found = self._hosts.own(_read_shard, path)
        text = hashlib.sha256(b"".join(sample.tokens.tobytes() for sample in found.samples))
        contents = self._hosts.each(lambda: (found.is_scored, text.digest()))
        return found if len(set(contents)) == 1 else None

    def cache_has_room(self, path: Path, size: int) -> bool:
        """Whether a shard's file may grow to so many bytes, beside the others of its corpus."""
        used = sum(f.stat().st_size for f in path.parent.glob("*.safetensors") if f != path)
        return self.agreed(used + size <= self.cache_limit)

    def save_to_cache(self, path: Path, samples: list[Sample], seconds: float) -> Shard:
        """Returns the shard as later runs will read it."""
        self._hosts.each(_write_shard, path, samples, self.agreed(seconds))
        return _read_shard(path)

    def _responses_path(self, visit: int) -> Path:
        return self._responses / f"{visit:06}.safetensors"

    def _require_shared(self) -> None:
        probe = self.path / f".{self._hosts.first(secrets.token_hex)}.partial"
        self._hosts.first(files.write_text, probe, "")
        seen = self._hosts.each(probe.exists)
        self._hosts.first(probe.unlink)
        if not all(seen):
            raise StorageError(f"Not every host sees {self.path}. Choose a folder that they share.")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with files.writing(path):
        if path.exists() and not path.is_dir():
            raise StorageError(f"{path} is a file. Choose a new folder for the run.")
        path.mkdir(parents=True, exist_ok=True)
        foreign = [p for p in path.iterdir() if p.name != _LOCK and p.suffix != ".partial"]
        if foreign and not (path / RECORD).exists():
            raise StorageError(f"{path} holds files that are not a run's. Choose a new folder.")
    with files.locked(path / _LOCK, f"Another run is training in {path}."):
        for leftover in path.glob(".*.partial"):
            leftover.unlink()
        yield


def _read_record(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"version": FORMAT_VERSION, "settings": {}, "seconds": 0.0}
    record = files.read_json(path)
    files.check_version(path, record.get("version"), FORMAT_VERSION)
    with contextlib.suppress(KeyError, TypeError):
        numbers = [record["seconds"]]
        if "before" in record:
            numbers += record["before"]["alpha"], record["before"]["seconds"]
        if record.get("result"):
            *figures, trained, decoded = astuple(Result(**record["result"]))
            numbers += *figures, *trained, *decoded, record["budget"]["minutes"] or 0
        real = all(type(number) in (int, float) and 0 <= number < math.inf for number in numbers)
        if real and isinstance(record["settings"], dict):
            return record
    raise StorageError(f"{path} is damaged. Restore it, or train in another folder.")


def _append_line(path: Path, line: str) -> None:
    with files.writing(path), path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def _rewind_log(path: Path, step: int) -> list[dict[str, Any]]:
    kept = []
    for line in files.read_text(path).splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill can cut a line off
            if (entry := json.loads(line))["step"] <= step:
                kept.append(entry)
    files.write_text(path, "".join(json.dumps(entry) + "\n" for entry in kept))
    return kept


def _delete_others(kept: Path) -> None:
    for path in set(kept.parent.glob("*.safetensors")) - {kept}:
        path.unlink()


def _write_export(folder: Path, student: Student, parameters: Parameters, export: Export) -> None:
    """Only the weights differ between two exports of a run, and they are written last.

    Their own file says how good they are, so that no kill can leave them with another's figure.
    """
    tensors = student.export(folder, parameters)
    metadata = {"format": "pt", "specjax_version": FORMAT_VERSION, **export._asdict()}
    with files.replacing(folder / _WEIGHTS, SafetensorError) as temporary:
        save_file(tensors, temporary, {key: str(value) for key, value in metadata.items()})
        shutil.copymode(folder / "config.json", temporary)


def _read_export(path: Path) -> Export | None:
    if not path.exists():
        return None
    with _reading(path, "specjax_version", FORMAT_VERSION) as file:
        return Export(int(file.metadata()["step"]), float(file.metadata()["alpha"]))


def _write_shard(path: Path, samples: list[Sample], seconds: float = 0.0) -> None:
    metadata = {"version": str(shard.FORMAT_VERSION), "seconds": repr(seconds)}
    with files.replacing(path) as temporary:
        temporary.write_bytes(save(shard.to_arrays(samples), metadata))


def _read_shard(path: Path) -> Shard:
    with _reading(path, "version", shard.FORMAT_VERSION) as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return Shard(shard.from_arrays(arrays), float(file.metadata()["seconds"]))


@contextlib.contextmanager
def _reading(path: Path, version_key: str, version: int) -> Iterator[safe_open]:
    """Opens a safetensors file of ours. A fault in reading it is reported as damage."""
    try:
        with safe_open(path, framework="numpy") as file:
            files.check_version(path, (file.metadata() or {}).get(version_key), version)
            yield file
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise StorageError(f"{path} is damaged ({error}). Delete it and run again.") from error
