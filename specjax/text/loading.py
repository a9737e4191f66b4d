"""A tokenizer from a checkpoint's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specjax.errors import ModelError
from specjax.files import read_json, read_text
from specjax.text.tokenizer import Tokenizer

_DEFINITION = "tokenizer.json"
_SETTINGS = "special_tokens_map.json", "tokenizer_config.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
FILES = _DEFINITION, *_SETTINGS, *_TEMPLATES.values()


def tokenizer_files(*folders: Path) -> dict[str, Path]:
    """Where each file is. A fine-tune's folder comes after its base's, and overrides it."""
    files: dict[str, Path] = {}
    for folder in folders:
        found = {name: folder / name for name in FILES if (folder / name).exists()}
        if files and _settings(found).get("chat_template"):
            files = {name: path for name, path in files.items() if name not in _TEMPLATES.values()}
        files |= found
    return files


def read_tokenizer(*folders: Path) -> Tokenizer | None:
    """The tokenizer in a checkpoint's folders, if it has one."""
    files = tokenizer_files(*folders)
    if (path := files.get(_DEFINITION)) is None:
        return None
    settings = _settings(files)
    arguments = read_text(path), _templates(files, settings), _special_tokens(settings)
    try:
        return Tokenizer(*arguments)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ModelError(f"{path} is damaged ({error}). Download or copy it again.") from error


def _settings(files: Mapping[str, Path]) -> dict[str, Any]:
    documents = (read_json(files[name]) for name in _SETTINGS if name in files)
    return {key: value for document in documents for key, value in document.items()}


def _templates(files: Mapping[str, Path], settings: dict[str, Any]) -> dict[str, str]:
    if found := {key: read_text(files[name]) for key, name in _TEMPLATES.items() if name in files}:
        return found
    given = settings.get("chat_template")
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    named: dict[str, Any] = given if isinstance(given, dict) else {"default": given}
    templates = {key: named[key] for key in _TEMPLATES if named.get(key) is not None}
    if not all(isinstance(template, str) for template in templates.values()):
        folder = files[_DEFINITION].parent
        raise ModelError(f"The chat_template in {folder} is not text. Mend tokenizer_config.json.")
    return templates


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in sorted(settings.items())
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}
