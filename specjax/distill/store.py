"""A run's files: its record, its log, its checkpoints, its export and the cache of data.

This is the only part of the trainer that knows of hosts. Every host calls the same methods in the
same order, and gets the same results and the same errors. The first host writes the run's folder,
which all must see. Each host writes its own shards of a checkpoint, and its own cache.
"""

import contextlib
import hashlib
import json
import secrets
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, Self, TypeVar

from specjax import files
from specjax.distill import checkpoints, run_files
from specjax.distill.board import Board
from specjax.distill.checkpoints import Progress
from specjax.distill.data.shard import Sample, Shard
from specjax.distill.display import plot_curve
from specjax.distill.run_files import FORMAT_VERSION, WEIGHTS, Export
from specjax.distill.stages import Stages
from specjax.distill.step import TrainState
from specjax.distill.students.protocol import Parameters, Student
from specjax.errors import OptionError, StorageError
from specjax.placement import Placement, fetch

T = TypeVar("T")

_LOG, _LOCK = "metrics.jsonl", ".lock"
_WRITE_SECONDS = 600
"""Runs share the cache without a lock, so a newer temporary file there may still be in use."""


class Store:
    """Making one touches no file. A run uses it within `opened`.

    Attributes:
        path: The run's folder.
        cache: The folder for the target's work, which runs share.
        cache_limit: The bytes that one corpus may take there.
        record: The contents of run.json.
        metrics: The lines of metrics.jsonl, once `rewind_log` has read them.
        stages: Counts where the seconds go.
    """

    def __init__(
        self,
        path: Path,
        cache: Path,
        cache_limit: float,
        placement: Placement,
        board: Board | None = None,
    ) -> None:
        self.stages, self._board = Stages(), board
        self.path, self.cache, self.cache_limit = path, cache, cache_limit
        self.record: dict[str, Any] = {}
        self.metrics: list[dict[str, Any]] = []
        self._hosts, self._responses = placement.hosts, path / "training/responses"
        self._checkpoints = path.resolve() / "training/checkpoints"
        self._saved_responses: list[Path] = []
        """The files of the draft's responses that the checkpoints resume from, oldest first."""

    @contextlib.contextmanager
    def opened(self, started: float) -> Iterator[Self]:
        """Locks a folder that is new, empty or a run's. The clock counts from `started`."""
        with self._hosts.entering(_locked(self.path)):
            if self._hosts.several:
                self._require_shared()
            self.record = self._hosts.first(run_files.read_record, self.path)
            self._origin = started - self.record["seconds"]
            with self.stages.counting(started, self.record.get("stages", {})):
                try:
                    yield self
                finally:
                    if self._board:
                        self._board.close()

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
        if stored:  # a run that records neither is from a release that had only these
            stored |= {"part": "all", "optimizer": "adam"} | stored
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
        self.record |= self.agreed(facts | {"seconds": self.seconds, "stages": self.stages.seconds})
        self._hosts.first(run_files.write_record, self.path, self.record)

    def check_board(self) -> None:
        """Finds a folder for TensorBoard that cannot be made, long before the first step."""
        if self._board:
            self._hosts.first(self._board.make_folder)

    def save_card(self, text: str) -> None:
        self._hosts.first(files.write_text, self.path / "README.md", text)

    def save_plot(self) -> None:
        self._hosts.first(plot_curve, self.path / "curve.png", self.metrics)

    def log(self, **values: object) -> None:
        line = {"version": FORMAT_VERSION, **values, "seconds": round(self.seconds, 1)}
        self.metrics.append(line)
        self._hosts.first(run_files.append_line, self.path / _LOG, json.dumps(line))
        if self._board:
            self._hosts.first(self._board.write, line)

    def rewind_log(self, step: int) -> None:
        """Reads the log, and drops its lines after a step. Those steps will be taken again."""
        self.metrics = self._hosts.first(run_files.rewind_log, self.path / _LOG, step)
        if self._board:
            self._hosts.first(self._board.open, step + 1)

    def saved_step(self) -> int | None:
        """The step of the latest checkpoint, if there is one."""
        return self._hosts.first(checkpoints.latest, self._checkpoints)

    def save_checkpoint(self, state: TrainState, progress: Progress) -> None:
        """Also deletes the draft's responses of the visits that no checkpoint resumes from."""
        if self.saved_step() != progress.step:
            self._hosts.first(checkpoints.make_room, self._checkpoints, state)
            checkpoints.save(self._checkpoints, state, progress)
            self._hosts.first(checkpoints.seal, self._checkpoints, progress.step)
            self._saved_responses.append(self._responses_path(progress.position.visit))
        self.save_record()
        self._hosts.first(_delete_others, self._responses, self._saved_responses[-2:])

    def drop_earlier_checkpoint(self) -> None:
        """A finished run keeps only its last, so as to take half the space."""
        self._hosts.first(checkpoints.remove_earlier, self._checkpoints)
        if self._saved_responses:
            self._hosts.first(_delete_others, self._responses, self._saved_responses[-1:])

    def restore(self, step: int, shapes: TrainState) -> tuple[TrainState, Progress]:
        """The checkpoint of a step or, if it is damaged, the one before."""
        try:
            self._hosts.first(checkpoints.verify, self._checkpoints, step)
            state, progress = self._hosts.own(checkpoints.restore, self._checkpoints, step, shapes)
        except checkpoints.DamagedCheckpointError as error:
            aside = self._hosts.first(checkpoints.set_aside, self._checkpoints, step)
            fault = f"The checkpoint of step {step} is damaged ({error}), and is now in {aside}."
            if (earlier := self.saved_step()) is None:
                raise StorageError(
                    f"{fault} There is no earlier one. Run the command again to train from step 0 "
                    "on the cached data, or give this run's folder as the draft of a new run."
                ) from error
            warnings.warn(f"{fault} Going back to step {earlier}.", stacklevel=2)
            return self.restore(earlier, shapes)
        self._saved_responses = [self._responses_path(progress.position.visit)]
        return state, progress

    def exported(self) -> Export | None:
        return self._hosts.first(run_files.read_export, self.path / WEIGHTS)

    def export(self, student: Student, parameters: Parameters, export: Export) -> None:
        whole = fetch(parameters) if self._hosts.several else parameters
        self._hosts.first(run_files.write_export, self.path, student, whole, export)

    def responses(self, visit: int) -> list[Sample]:
        """What the draft wrote for a visit. It is empty if the file is gone or damaged."""
        found = self._hosts.first(run_files.read_shard, self._responses_path(visit))
        return found.samples if found else []

    def save_responses(self, visit: int, samples: list[Sample]) -> None:
        self._hosts.first(run_files.write_shard, self._responses_path(visit), samples)

    def cached(self, path: Path) -> Shard | None:
        """A shard of the cache. It counts only if every host has the same one."""
        found = self._hosts.own(run_files.read_shard, path)
        if self.on_any_host(found is None) or found is None:
            self._hosts.each(files.require_writable, path)  # before the shard is made
            files.remove_partials(path.parent, older_than=_WRITE_SECONDS)
            return None
        text = hashlib.sha256(b"".join(sample.tokens.tobytes() for sample in found.samples))
        contents = self._hosts.each(lambda: (found.is_scored, text.digest()))
        return found if len(set(contents)) == 1 else None

    def cache_has_room(self, path: Path, size: int) -> bool:
        """Whether a shard's file may grow to so many bytes, beside the others of its corpus."""
        used = sum(f.stat().st_size for f in path.parent.glob("*.safetensors") if f != path)
        return self.agreed(used + size <= self.cache_limit)

    def save_to_cache(self, path: Path, samples: list[Sample], seconds: float) -> Shard:
        """Returns the shard as later runs will read it."""
        return self._hosts.own(run_files.write_shard, path, samples, self.agreed(seconds))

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
        if foreign and not run_files.has_record(path):
            raise StorageError(f"{path} holds files that are not a run's. Choose a new folder.")
    with files.locked(path / _LOCK, f"Another run is training in {path}."):
        for leftover in path.glob(".*.partial"):
            leftover.unlink()
        for part in "training", "training/responses":
            files.remove_partials(path / part)
        yield


def _delete_others(folder: Path, kept: Collection[Path]) -> None:
    for path in set(folder.glob("*.safetensors")).difference(kept):
        path.unlink()
