"""A file of completions, one JSON record on each line, that a killed job can take up again."""

import contextlib
import json
import os
import shutil
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from specjax.errors import StorageError
from specjax.files import check_version, locked, replacing, to_json, writing
from specjax.generation.completion import Completion
from specjax.generation.settings import row_settings
from specjax.text.chat import Messages

FORMAT_VERSION = 1

SPEED_ONLY = "draft", "lookup", "num_draft"
"""Under an exact verifier, these change the speed and not the distribution."""

_OPENING = b'{"version": '
"""How each record starts, by which a cut-off last line is told from someone else's file."""


def as_record(out: Completion) -> dict[str, Any]:
    result = asdict(out) | {"stats": out.stats.as_dict()}
    return {"completion": result.pop("text")} | result


class Records:
    """The records of one job. Making one checks those that the file already has."""

    def __init__(
        self,
        path: Path,
        prompts: Sequence[str | Messages],
        setup: Mapping[str, Any],
        may_change: Container[str],
    ) -> None:
        """`setup` has the options and the models. Those in `may_change` need not match."""
        self.path, self._prompts, self._may_change = path, prompts, may_change
        self._setup = {("num_" if n == "top_logprobs" else "") + n: v for n, v in setup.items()}
        self._spans: dict[int, tuple[int, int]] = {}
        self._size, self._lacks_newline = 0, False
        if path.exists():
            with writing(path), path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    self._read_line(line, f"{path}, line {number}")

    def __contains__(self, index: object) -> bool:
        return index in self._spans

    def __len__(self) -> int:
        return len(self._spans)

    def append(self, index: int, result: Mapping[str, Any]) -> None:
        """Returns once the record is on the disk."""
        record = {**self._prompt_fields(index), **result, **row_settings(self._setup, index)}
        line, gap = f"{to_json(record)}\n".encode(), b"\n" * self._lacks_newline
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(gap + line)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(gap)
        self._add(index, line)

    def sort(self) -> None:
        """Puts the records in the order of the prompts."""
        if list(self._spans) == (order := sorted(self._spans)):
            return
        with replacing(self.path) as new, new.open("wb") as file, self.path.open("rb") as old:
            shutil.copymode(self.path, new)
            for start, size in map(self._spans.__getitem__, order):
                old.seek(start)
                file.write(old.read(size).rstrip(b"\r\n") + b"\n")

    def _prompt_fields(self, index: int) -> dict[str, Any]:
        prompt = self._prompts[index]
        name = "prompt" if isinstance(prompt, str) else "messages"
        return {"version": FORMAT_VERSION, "index": index, name: prompt}

    def _add(self, index: int | None, line: bytes) -> None:
        if index is not None:
            self._spans[index] = self._size, len(line)
        self._size, self._lacks_newline = self._size + len(line), not line.endswith(b"\n")

    def _read_line(self, line: bytes, source: str) -> None:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
            opening = line.rstrip(b"\0")[: len(_OPENING)]
            cut_off = b"\n" not in line and b"\r" not in line
            if cut_off and _OPENING.startswith(opening) and (opening or len(self)):
                return  # a kill cut it off, or a power cut left zeros
        self._add(self._check(record, source) if line.strip() else None, line)

    def _check(self, record: object, source: str) -> int:
        if not isinstance(record, dict) or not {"version", "index", "completion"} <= record.keys():
            raise StorageError(f"{source} is not a record of specjax's. Choose another file.")
        check_version(self.path, record["version"], FORMAT_VERSION)
        index = record["index"]
        if type(index) is not int or not 0 <= index < len(self._prompts) or index in self:
            raise StorageError(
                f"{source} has the index {index!r}, which is repeated or not among these "
                f"{len(self._prompts)} prompts. Choose another file."
            )
        expected = self._prompt_fields(index) | row_settings(self._setup, index)
        for name, value in json.loads(to_json(expected)).items():
            differs = _without_name(record.get(name)) != _without_name(value)
            if differs and name not in self._may_change:
                raise StorageError(
                    f"{source} is from another job: {name} was {record.get(name)!r:.200}, and is "
                    f"now {value!r:.200}. Give the same to resume it, or choose another file."
                )
        return index


def _without_name(value: object) -> object:
    """A model is known by its fingerprint, and not by its name, since it may have moved."""
    return value | {"name": None} if isinstance(value, dict) and "fingerprint" in value else value


@contextlib.contextmanager
def open_records(
    path: Path,
    prompts: Sequence[str | Messages],
    setup: Mapping[str, Any],
    may_change: Container[str] = (),
) -> Iterator[Records]:
    """Holds the file for this process alone."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not an ordinary file. Choose another file.")
        path = path.resolve() if path.is_symlink() else path
        path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_name(f".{path.name}.lock"), f"Another job is writing {path}."):
        yield Records(path, prompts, setup, may_change)
