"""A run's folder: whose it is, what it has measured, and how long it has taken."""

import contextlib
import json
import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from time import perf_counter
from typing import Any

from specjax.distill.result import Result
from specjax.errors import OptionError, StorageError
from specjax.files import (
    check_version,
    locked,
    read_json,
    read_text,
    write_json,
    write_text,
    writing,
)
from specjax.hosts import Hosts

FORMAT_VERSION = 1
RECORD = "run.json"
_LOCK = ".lock"


class Folder:
    """Only the first host writes here."""

    def __init__(self, path: Path, started: float, hosts: Hosts) -> None:
        self.path, self.hosts = path, hosts
        self.checkpoints, self.responses = (
            path / "training/checkpoints",
            path / "training/responses",
        )
        self._metrics = path / "metrics.jsonl"
        self.record: dict[str, Any] = {"version": FORMAT_VERSION, "settings": {}, "seconds": 0.0}
        if hosts.first((file := path / RECORD).exists):
            self.record = hosts.first(read_json, file)
            check_version(file, self.record.get("version"), FORMAT_VERSION)
            if not _is_whole(self.record):
                raise StorageError(f"{file} is damaged. Restore it, or train in another folder.")
        self._origin = started - self.record["seconds"]

    @property
    def seconds(self) -> float:
        """Spent on the run, over all its starts."""
        return perf_counter() - self._origin

    def claim(self, settings: Mapping[str, Any]) -> None:
        """Refuses settings other than those that the run began with."""
        stored = self.record["settings"]
        changed = [name for name, value in settings.items() if stored.get(name, value) != value]
        if changed:
            details = "; ".join(f"{n} was {stored[n]!r}, now {settings[n]!r}" for n in changed)
            raise OptionError(
                f"{self.path} holds a run with other settings: {details}. Give the same ones to "
                "resume it, or choose another folder."
            )
        stored.update(settings)

    def save(self, **facts: Any) -> None:
        self.record |= self.hosts.first(lambda: facts | {"seconds": self.seconds})
        self.hosts.first(write_json, self.path / RECORD, self.record)

    def log(self, **values: Any) -> None:
        line = json.dumps({"version": FORMAT_VERSION, **values, "seconds": round(self.seconds, 1)})
        self.hosts.first(_append, self._metrics, line)

    def metrics(self) -> list[dict[str, Any]]:
        """Every whole line. A kill can leave the last one cut off."""
        text = self.hosts.first(lambda: read_text(self._metrics) if self._metrics.exists() else "")
        records = []
        for line in text.splitlines():
            with contextlib.suppress(json.JSONDecodeError):
                records.append(json.loads(line))
        return [r for r in records if isinstance(r, dict) and type(r.get("step")) is int]

    def rewind(self, step: int) -> None:
        """Drops the metrics of steps that were lost, and will be made again."""
        kept = (record for record in self.metrics() if record["step"] <= step)
        self.hosts.first(write_text, self._metrics, "".join(json.dumps(r) + "\n" for r in kept))


def _append(path: Path, line: str) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def _is_whole(record: dict[str, Any]) -> bool:
    try:
        numbers = [record["seconds"]]
        if "before" in record:
            numbers += record["before"]["alpha"], record["before"]["seconds"]
        if record.get("result"):
            *figures, trained, decoded = astuple(Result(**record["result"]))
            numbers += *figures, *trained, *decoded, record["budget"]["minutes"] or 0
        real = all(type(number) in (int, float) and 0 <= number < math.inf for number in numbers)
        return real and isinstance(record["settings"], dict)
    except (KeyError, TypeError):
        return False


@contextlib.contextmanager
def open_folder(path: Path, started: float, hosts: Hosts) -> Iterator[Folder]:
    """Holds a folder that is new, empty or a run's, for this run alone."""
    with hosts.entering(_held(path)):
        if hosts.several:
            _require_shared(path, hosts)
        yield Folder(path, started, hosts)


def _require_shared(path: Path, hosts: Hosts) -> None:
    probe = path / f".{hosts.first(secrets.token_hex)}.partial"
    hosts.first(write_text, probe, "")
    seen = hosts.each(probe.exists)
    hosts.first(probe.unlink)
    if not all(seen):
        raise StorageError(f"Not every host sees {path}. Choose a folder that they share.")


@contextlib.contextmanager
def _held(path: Path) -> Iterator[None]:
    with writing(path):
        if path.exists() and not path.is_dir():
            raise StorageError(f"{path} is a file. Choose a new folder for the run.")
        path.mkdir(parents=True, exist_ok=True)
        foreign = [p for p in path.iterdir() if p.name != _LOCK and p.suffix != ".partial"]
        if foreign and not (path / RECORD).exists():
            raise StorageError(f"{path} holds files that are not a run's. Choose a new folder.")
    with locked(path / _LOCK, f"Another run is training in {path}."):
        for leftover in path.glob(".*.partial"):
            leftover.unlink()
        yield
