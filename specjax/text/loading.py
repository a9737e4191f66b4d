"""Reads and copies the files of a checkpoint's tokenizer."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.errors import ModelError
from specjax.files import read_json, read_text, replacing, write_text
from specjax.text.tokenizer import Tokenizer

_DEFINITION = "tokenizer.json"
_SETTINGS = "special_tokens_map.json", "tokenizer_config.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
FILES = _DEFINITION, *_SETTINGS, *_TEMPLATES.values()
"""The names of all the files that a tokenizer may be read from."""


def read_tokenizer(*folders: Path) -> Tokenizer | None:
    """Reads the tokenizer in some folders, if any. A later folder's files override the earlier."""
    files = _files(folders)
    if (path := files.get(_DEFINITION)) is None:
        return None
    settings = _settings(files)
    text, templates, special = read_text(path), _last_templates(folders), _special_tokens(settings)
    try:
        return Tokenizer(text, templates, special, settings.get("added_tokens_decoder"))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ModelError(f"{path} is damaged ({error}). Download or copy it again.") from error


def has_template(folder: Path) -> bool:
    """Whether a folder holds a chat template."""
    return bool(_templates(folder))


def copy_tokenizer(folders: Sequence[Path], destination: Path) -> None:
    """Copies into one folder the files that `read_tokenizer` would use from several."""
    for name, path in _files(folders).items():
        with replacing(destination / name) as temporary:
            shutil.copyfile(path, temporary)
    for key, template in _last_templates(folders).items():
        write_text(destination / _TEMPLATES[key], template)


def _files(folders: Sequence[Path]) -> dict[str, Path]:
    paths = (folder / name for folder in folders for name in (_DEFINITION, *_SETTINGS))
    return {path.name: path for path in paths if path.exists()}


def _last_templates(folders: Sequence[Path]) -> dict[str, str]:
    """The chat templates of the last folder that has any."""
    return next(filter(None, map(_templates, reversed(folders))), {})


def _settings(files: Mapping[str, Path]) -> dict[str, Any]:
    documents = (read_json(files[name]) for name in _SETTINGS if name in files)
    return {key: value for document in documents for key, value in document.items()}


def _templates(folder: Path) -> dict[str, str]:
    """A folder's chat templates by name, from their own files or else from its settings."""
    paths = {key: folder / name for key, name in _TEMPLATES.items()}
    if found := {key: read_text(path) for key, path in paths.items() if path.exists()}:
        return found
    given = _settings(_files([folder])).get("chat_template")
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    named: dict[str, Any] = given if isinstance(given, dict) else {"default": given}
    templates = {key: named[key] for key in _TEMPLATES if named.get(key) is not None}
    if not all(isinstance(template, str) for template in templates.values()):
        raise ModelError(f"The chat_template in {folder} is not text. Mend tokenizer_config.json.")
    return templates


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in sorted(settings.items())
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}
