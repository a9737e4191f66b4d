"""A file of completions, one JSON record on each line, that a killed job can take up again.

A whole record of another job means that the file is not this job's, and it is left alone.
Otherwise one record of this job shows that it is, and any broken line is then done again.
"""

import contextlib
import json
import os
import shutil
import warnings
from codecs import BOM_UTF8
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from specjax import files
from specjax.errors import StorageError
from specjax.files import writing
from specjax.generation.completion import Completion
from specjax.generation.record_format import FORMAT_VERSION as FORMAT_VERSION
from specjax.generation.record_format import OPENING, BrokenLineError, Check, RecordFormat
from specjax.text.chat import Messages

SPEED_ONLY = "draft", "lookup", "num_draft", "tree"
"""Under an exact verifier, these change the speed and not the distribution."""

_STATS = "new_tokens", "rounds", "accepted", "judged", "overlap", "lossy", "decode_seconds"
"""The statistics that are read back from records. Every release has written them."""


def as_record(out: Completion) -> dict[str, Any]:
    result = asdict(out) | {"stats": out.stats.as_dict()}
    return {"completion": result.pop("text")} | result


def has_result(record: Mapping[str, Any]) -> bool:
    """Whether a record holds what `as_record` gives, in the right types."""
    stats, reason = record.get("stats"), record.get("finish_reason")
    if not (isinstance(stats, dict) and isinstance(reason, str)):
        return False
    lists = record.get("tokens"), record.get("logprobs"), [stats.get(name) for name in _STATS]
    return all(isinstance(x, list) and all(isinstance(n, int | float) for n in x) for x in lists)


class _Span(NamedTuple):
    """Where a line is in the file, in bytes."""

    start: int
    size: int


class Records:
    """The records of one job. Making one checks those in the file, and takes out broken lines."""

    def __init__(self, path: Path, form: RecordFormat) -> None:
        self.path, self._format = path, form
        self._spans: dict[int, _Span] = {}
        self._size, self._lacks_newline = 0, False
        with writing(path):
            if path.exists() and (broken := self._scan()):
                self._set_aside(broken)
            if path.exists() and len(self) < len(form.prompts):
                path.open("ab").close()  # a read-only file is refused before any work

    def __contains__(self, index: object) -> bool:
        return index in self._spans

    def __len__(self) -> int:
        return len(self._spans)

    def append(self, index: int, result: Mapping[str, Any]) -> None:
        """Returns once the record is on the disk."""
        line, gap = self._format.line(index, result), b"\n" * self._lacks_newline
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(gap + line)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(gap)
        self._spans[index] = self._pass(line)

    def sort(self) -> None:
        """Puts the records in the order of the prompts."""
        has_tail = self.path.exists() and self.path.stat().st_size > self._size
        if has_tail or list(self._spans) != sorted(self._spans):
            self._rewrite()

    def read(self) -> list[dict[str, Any]]:
        """The records, in the order of the prompts."""
        return list(map(json.loads, self._lines(span for _, span in sorted(self._spans.items()))))

    def _pass(self, line: bytes) -> _Span:
        """Moves the end of the file past a line."""
        span = _Span(self._size, len(line))
        self._size, self._lacks_newline = self._size + len(line), not line.endswith(b"\n")
        return span

    def _lines(self, spans: Iterable[_Span]) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for start, size in spans:
                file.seek(start)
                yield file.read(size).removeprefix(BOM_UTF8).rstrip(b"\r\n") + b"\n"

    def _rewrite(self) -> None:
        """Leaves only the records in the file, in order."""
        old = dict(sorted(self._spans.items()))
        with files.replacing(self.path) as new, new.open("wb") as file:
            shutil.copymode(self.path, new)
            self._spans, self._size, self._lacks_newline = {}, 0, False
            for index, line in zip(old, self._lines(old.values()), strict=True):
                file.write(line)
                self._spans[index] = self._pass(line)

    def _scan(self) -> dict[int, _Span]:
        """Finds the records, and returns the broken lines by their numbers."""
        broken, refusal = {}, ""
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    self._read_line(line, number)
                except BrokenLineError as error:
                    if self._is_cut_off(line):
                        break
                    broken[number] = self._pass(line)
                    ours = type(error) is BrokenLineError and self._format.starts_as_record(line)
                    refusal = refusal or ("" if ours else str(error))
        if refusal and not self._spans:
            raise StorageError(refusal)
        return broken

    def _read_line(self, line: bytes, number: int) -> None:
        if not line.strip():
            self._pass(line)
        elif (index := self._format.check(_parse(line), self.path, number)) in self:
            raise BrokenLineError(f"{self.path}, line {number} repeats a record.")
        else:
            self._spans[index] = self._pass(line)

    def _is_cut_off(self, line: bytes) -> bool:
        """Whether it is a last line that a kill cut off, or that a power cut left as zeros."""
        opening = line.rstrip(b"\0")[: len(OPENING)]
        unended = b"\n" not in line and b"\r" not in line and _parse(line) is None
        return unended and OPENING.startswith(opening) and bool(opening or self._spans)

    def _set_aside(self, broken: Mapping[int, _Span]) -> None:
        """Moves the broken lines to a file of their own, since a person may have written them."""
        aside = self.path.with_name(f".{self.path.name}.damaged")
        with writing(aside), aside.open("ab") as file:
            file.writelines(self._lines(broken.values()))
            file.flush()
            os.fsync(file.fileno())
        self._rewrite()
        more = f" and {len(broken) - 1} more are" if len(broken) > 1 else " is"
        warnings.warn(
            f"{self.path}, line {min(broken)}{more} damaged, and now in {aside}. "
            "What is missing is done again.",
            stacklevel=2,
        )


def _parse(line: bytes) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(line.decode("utf-8-sig"))
    return None


def check_destination(path: Path) -> Path:
    """Refuses a place where no records can be written, and returns the file behind any link."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not an ordinary file. Choose another file.")
        path = Path(os.path.realpath(path)) if path.is_symlink() else path
    files.require_writable(path)
    return path


@contextlib.contextmanager
def open_records(
    path: Path,
    prompts: Sequence[str | Messages],
    setup: Mapping[str, Any],
    may_change: Container[str] = (),
    is_whole: Check = bool,
) -> Iterator[Records]:
    """Holds the file for this process alone. The other arguments are those of `RecordFormat`."""
    path = check_destination(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(path.with_name(f".{path.name}.lock"), f"Another job is writing {path}."):
        files.remove_partials(path.parent, path.name)
        yield Records(path, RecordFormat(prompts, setup, may_change, is_whole))
