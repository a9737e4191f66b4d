"""Reading the small files of a checkpoint, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from specjax.errors import ModelError


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A JSON object. An optional file that is absent reads as an empty one."""
    if optional and not path.exists():
        return {}
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Mend or replace it.") from error
    if not isinstance(document, dict):
        raise ModelError(f"{path} should hold a JSON object. Mend or replace it.")
    return document
