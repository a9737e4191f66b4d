"""Files of prompts, as people have them. One reader serves every command."""

import codecs
import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from specjax.errors import PromptError
from specjax.text.chat import check_messages

_FIELDS = ("prompt", "messages", "conversations", "turns", "text")
_RESPONSES = ("completion", "response", "answer", "output")
_MT_BENCH = (
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Example(NamedTuple):
    """One entry of a file."""

    prompt: str | list[dict[str, Any]]
    task: str | None
    source: str
    """The file and line, for messages about it."""
    response: str | None = None
    """The answer that came with the prompt."""
    tools: Any = None
    answer: str | None = None
    """A short right answer, to mark completions by."""
    json_schema: Any = None


def read_prompts(path: str | Path, field: str | None = None) -> Iterator[Example]:
    """Streams the prompts of a file. docs/prompts.md lists the formats."""
    for source, record in read_entries(Path(path)):
        try:
            yield _example(record, field, source)
        except PromptError as error:
            raise PromptError(f"{source}: {error}") from None


def read_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Each entry's file and line, and the entry as it is."""
    count = 0
    try:
        with _open(path) as file:
            for line, record in _records(path, _lines(path, file)):
                yield f"{path}, line {line}", record
                count += 1
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise PromptError(
            f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}."
        ) from error
    if not count:
        raise PromptError(f"{path} holds no prompts.")


def _open(path: Path) -> IO[str]:
    file: Any = path.open("rb")
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = _ClosingGzip(fileobj=file)
    wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors="surrogateescape")


class _ClosingGzip(gzip.GzipFile):
    def close(self) -> None:
        file: Any = self.fileobj
        super().close()
        if file:
            file.close()


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        try:
            if b"\0" in line.encode():
                raise UnicodeError
        except UnicodeError:
            raise PromptError(f"{path}, line {number}: not UTF-8 text. Save it as UTF-8.") from None
        yield line


def _records(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each record, with the line that it starts on."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    numbered = itertools.dropwhile(lambda item: not item[1].strip(), enumerate(lines, 1))
    start, first = next(numbered, (1, ""))
    lines = itertools.chain([first], (line for _, line in numbered))
    if suffix in (".csv", ".tsv"):
        return _csv_records(path, lines, start)
    if suffix in (".json", ".jsonl", ".ndjson") or first.lstrip().startswith(('{"', '[{"')):
        return _json_records(path, lines, start)
    return ((number, line.strip()) for number, line in enumerate(lines, start) if line.strip())


def _json_records(path: Path, lines: Iterator[str], start: int) -> Iterator[tuple[int, Any]]:
    """JSON values one after another, or the elements of an array, however they lie on lines."""
    decoder, text, at, line = json.JSONDecoder(), "", 0, start
    opened = in_array = False
    while True:
        if at == len(text):
            text, at = next(lines, ""), 0
            if not text:
                break
        if text[at].isspace() or (in_array and text[at] == ","):
            line, at = line + (text[at] == "\n"), at + 1
        elif (text[at] == "[" and not opened) or (text[at] == "]" and in_array):
            opened, in_array, at = True, text[at] == "[", at + 1
        else:
            try:
                record, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only an error at the very end asks for more.
                wanted = text.count("\n", at) + 1 if error.pos >= len(text) else 0
                if more := "".join(itertools.islice(lines, wanted)):
                    text, at = text[at:] + more, 0
                    continue
                fault = line + text.count("\n", at, error.pos)
                raise PromptError(
                    f"{path}, line {line}: the record that starts here is not valid JSON "
                    f"({error.msg.removesuffix(' at')}, line {fault})."
                ) from None
            except (ValueError, RecursionError):
                raise PromptError(
                    f"{path}, line {line}: the record is nested too deep, or a number is too long."
                ) from None
            yield line, record
            opened, line, at = True, line + text.count("\n", at, end), end
    if in_array:
        raise PromptError(f"{path}, line {line}: the array is never closed. Is the file cut off?")


def _csv_records(path: Path, lines: Iterator[str], start: int) -> Iterator[tuple[int, Any]]:
    header = next(lines)
    if header.lower().startswith("sep="):
        header, start = next(lines, ""), start + 1
    delimiter = max(",;\t|", key=header.count)
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, strict=True)
    csv.field_size_limit(max(csv.field_size_limit(), 2**30))
    line = start
    try:
        names = [name.strip() for name in next(reader, [])]
        line = start + reader.line_num
        for row in reader:
            if any(cell.strip() for cell in row[len(names) :]):
                raise csv.Error(f"{len(row)} cells under {len(names)} headings")
            if any(cell.strip() for cell in row):
                yield line, dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))
            line = start + reader.line_num
    except csv.Error as error:
        raise PromptError(
            f"{path}, line {line}: not valid CSV ({error}). Quote cells that hold {delimiter!r}."
        ) from None


def _example(record: Any, field: str | None, source: str) -> Example:
    prompt = _prompt(record, field)
    fields = {k.lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    answers = [fields.get(name) for name in _RESPONSES]
    while isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        answers.insert(0, prompt.pop().get("content"))
        check_messages(prompt)
    texts = (text for text in answers if isinstance(text, str) and text.strip() and text != prompt)
    extras = next(texts, None), fields.get("tools"), _answer(fields), fields.get("json_schema")
    return Example(prompt, _task(fields), source, *extras)


def _answer(fields: dict[str, Any]) -> str | None:
    """GSM8K gives its working and then "#### 42", which Spec-Bench keeps as a `reference`."""
    answer, reference = fields.get("answer"), fields.get("reference")
    reference = reference[0] if isinstance(reference, list) and reference else reference
    if answer is None and isinstance(reference, str) and "####" in reference:
        answer = reference
    given = type(answer) in (str, int, float)
    return (str(answer).rpartition("####")[2].strip() or None) if given else None


def _prompt(record: Any, field: str | None) -> str | list[dict[str, Any]]:
    name, value = _select(record, field) if isinstance(record, dict) else ("prompt", record)
    if field and not isinstance(record, dict):
        raise PromptError(f"the entry has no fields, so no {field!r}.")
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        messages = [_message(turn) for turn in value]
        check_messages(messages)
        return messages
    if name.lower() == "turns" and isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, str):
        raise PromptError(f"{name!r} should be text or chat messages, not {value!r:.60}.")
    if not value.strip():
        raise PromptError(f"{name!r} is empty. Fill it in or remove the entry.")
    return value


def _select(record: dict[str, Any], field: str | None) -> tuple[str, Any]:
    names = {name.strip().lower(): name for name, value in record.items() if value is not None}
    wanted = [field] if field else _FIELDS
    for name in wanted:
        if found := name if record.get(name) is not None else names.get(name.lower()):
            return found, record[found]
    raise PromptError(
        f"no {' or '.join(map(repr, wanted))} among the fields {list(record)!r:.200}. "
        "Name the prompt's field with --field."
    )


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    if "role" in turn or not isinstance(turn.get("from"), str):
        return turn
    return {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn.get("value")}


def _task(fields: dict[str, Any]) -> str | None:
    task = fields.get("category") or fields.get("task")
    if "turns" in fields and task in _MT_BENCH:
        return "conversation"  # as Spec-Bench reports them
    return str(task).strip() if task else None
