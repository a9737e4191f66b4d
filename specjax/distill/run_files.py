"""How each of a run's files is written and read, and what becomes of a damaged one.

Only the store calls these functions. What can be made again reads as absent, with a warning.
"""

import contextlib
import json
import math
import shutil
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save, save_file

from specjax import files
from specjax.distill.data import shard
from specjax.distill.data.shard import Sample, Shard
from specjax.distill.result import Result
from specjax.distill.students.protocol import Parameters, Student
from specjax.errors import StorageError

T = TypeVar("T")

FORMAT_VERSION = 1
RECORD, WEIGHTS = "run.json", "model.safetensors"
_SPARE_RECORD = "training/run.json"
"""Nothing else says what the run's settings are, so without a copy it could not be resumed."""


class Export(NamedTuple):
    """The step whose weights are in the folder, and their held-out acceptance."""

    step: int
    alpha: float


def has_record(folder: Path) -> bool:
    return (folder / RECORD).exists() or (folder / _SPARE_RECORD).exists()


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    for name in RECORD, _SPARE_RECORD:
        files.write_json(folder / name, record)


def read_record(folder: Path) -> dict[str, Any]:
    """The run's record, mended from its copy if need be. A new run's has no settings."""
    path = folder / RECORD
    if not has_record(folder):
        return {"version": FORMAT_VERSION, "settings": {}, "seconds": 0.0}
    if record := _whole_record(path):
        return record
    if not (record := _whole_record(folder / _SPARE_RECORD)):
        raise StorageError(f"{path} is damaged. Restore it, or train in another folder.")
    warnings.warn(f"{path} is damaged or missing, and is restored from its copy.", stacklevel=2)
    files.write_json(path, record)
    return record


def stored_settings(folder: Path) -> dict[str, Any]:
    """Those of the run in a folder, if there is one. It mends nothing, so it needs no lock."""
    with contextlib.suppress(OSError):  # opening the run explains a path that cannot be read
        if folder.is_dir():
            record = _whole_record(folder / RECORD) or _whole_record(folder / _SPARE_RECORD)
            return record["settings"] if record else {}
    return {}


def _whole_record(path: Path) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        record = json.loads(_read_bytes(path))
        files.check_version(path, record["version"], FORMAT_VERSION)
        numbers = [record["seconds"], *record.get("stages", {}).values()]
        if "before" in record:
            before = record["before"]
            numbers += before["alpha"], before["seconds"], before.get("predicting", 0)
            for accepted, judged in before.get("counts", []):
                numbers += accepted, judged
        if record.get("result"):
            numbers += (
                *jax.tree.leaves(astuple(Result(**record["result"]))),
                record["budget"]["minutes"] or 0,
            )
        real = all(type(number) in (int, float) and 0 <= number < math.inf for number in numbers)
        if real and isinstance(record["settings"], dict):
            return record
    return None


def append_line(path: Path, line: str) -> None:
    with files.writing(path), path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def rewind_log(path: Path, step: int) -> list[dict[str, Any]]:
    """Keeps the whole lines up to a step, and returns them."""
    kept = []
    for line in _read_bytes(path).splitlines():
        with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError):
            entry = json.loads(line)
            figures = [entry["step"], entry["tokens"], entry["seconds"]]
            figures += (entry[name] for name in ("alpha", "held_out_alpha") if name in entry)
            figures += entry.get("held_out_slots", [])
            if all(type(figure) in (int, float) for figure in figures) and entry["step"] <= step:
                kept.append(entry)
    files.write_text(path, "".join(json.dumps(entry) + "\n" for entry in kept))
    return kept


def write_export(folder: Path, student: Student, parameters: Parameters, export: Export) -> None:
    """Only the weights differ between two exports of a run, and they are written last.

    Their own file says how good they are, so that no kill can leave them with another's figure.
    """
    tensors = student.export(folder, parameters)
    metadata = {"format": "pt", "specjax_version": FORMAT_VERSION, **export._asdict()}
    with files.replacing(folder / WEIGHTS, SafetensorError) as temporary:
        save_file(tensors, temporary, {key: str(value) for key, value in metadata.items()})
        shutil.copymode(folder / "config.json", temporary)


def read_export(path: Path) -> Export | None:
    """Weights with no version are not a run's, and are refused so that they are not replaced."""

    def read(file: safe_open, metadata: Mapping[str, str]) -> Export:
        files.check_version(path, metadata.get("specjax_version"), FORMAT_VERSION)
        return Export(int(metadata["step"]), float(metadata["alpha"]))

    return _read_tensors(path, read, "The draft is exported again from the checkpoint.")


def write_shard(path: Path, samples: list[Sample], seconds: float = 0.0) -> Shard:
    """Returns the shard as `read_shard` will."""
    arrays = {name: np.ascontiguousarray(x) for name, x in shard.to_arrays(samples).items()}
    metadata = {"version": str(shard.FORMAT_VERSION), "seconds": repr(seconds)}
    with files.replacing(path) as temporary:
        temporary.write_bytes(save(arrays, metadata | {"crc32": _checksum(arrays)}))
    return Shard(shard.from_arrays(arrays), seconds)


def read_shard(path: Path) -> Shard | None:
    def read(file: safe_open, metadata: Mapping[str, str]) -> Shard:
        files.check_version(path, metadata["version"], shard.FORMAT_VERSION)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if "crc32" in metadata and metadata["crc32"] != _checksum(arrays):
            raise ValueError("its checksum is wrong")
        return Shard(shard.from_arrays(arrays), float(metadata["seconds"]))

    return _read_tensors(path, read, "New data takes its place.")


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Safetensors checks only sizes, and a draft would learn from garbled scores in silence."""
    value = 0
    for name in sorted(arrays):
        value = zlib.crc32(arrays[name].view(np.uint8).data, value)
    return f"{value:08x}"


def _read_tensors(
    path: Path, read: Callable[[safe_open, Mapping[str, str]], T], remedy: str
) -> T | None:
    try:
        path.open("rb").close()  # safetensors reports any failure to open as a missing file
        with safe_open(path, framework="numpy") as file:
            return read(file, file.metadata() or {})
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        warnings.warn(f"{path} is damaged ({error}). {remedy}", stacklevel=2)
        return None


def _read_bytes(path: Path) -> bytes:
    """A missing file reads as an empty one."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
