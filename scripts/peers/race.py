"""Contenders, and the notebook that their times go into."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specjax import StorageError
from specjax.cli.output import note
from specjax.files import check_version, read_json, write_json

FORMAT_VERSION = 1


class Prompt(NamedTuple):
    text: str
    """With the chat template applied."""
    ids: list[int]


Decode = Callable[[Prompt, int], tuple[int, float]]
"""From a prompt and a budget, to the tokens decoded greedily and their seconds."""


class Notebook:
    """Each result is on the disk once it is measured, so a run that was stopped goes on."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        blank = {"version": FORMAT_VERSION, "settings": settings, "results": {}}
        self._path, self._document = path, read_json(path) if path.exists() else blank
        check_version(path, self._document.get("version"), FORMAT_VERSION)
        self._results = self._document.get("results")
        if self._document.get("settings") != settings or not isinstance(self._results, dict):
            raise StorageError(f"{path} holds another comparison. Give --out a new folder.")

    def get(self, name: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        if name not in self._results:
            self._results[name] = measure(*arguments)
            write_json(self._path, self._document)
            note(f"{name}: {self._results[name]}")
        return self._results[name]


def race(
    book: Notebook, title: str, field: dict[str, Decode], prompts: Sequence[Prompt], budget: int
) -> dict[str, float]:
    """Each contender's tokens a second. They take turns at each prompt, so drift hits them all."""
    runs: dict[str, list[tuple[int, float]]] = {name: [] for name in field}
    for index, prompt in enumerate(prompts):
        for name in reversed(field) if index % 2 else field:
            runs[name].append(book.get(f"{title} {index}, {name}", field[name], prompt, budget))
    return {name: sum(n for n, _ in own) / sum(s for _, s in own) for name, own in runs.items()}
