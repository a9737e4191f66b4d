"""The keyword options of generation, checked and dealt out to the prompts."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

import numpy as np

from specjax.draft import Drafter
from specjax.errors import OptionError
from specjax.models import Model
from specjax.sampling import Options
from specjax.sampling.options import is_whole
from specjax.verify import Verifier

T = TypeVar("T")


@dataclass(frozen=True)
class PerPrompt(Generic[T]):
    """An option with one value for each prompt of a batch."""

    values: Sequence[T]

    def __post_init__(self) -> None:
        if not isinstance(self.values, Iterable) or isinstance(self.values, str):
            raise OptionError(f"PerPrompt takes a list of values, not {self.values!r}.")
        object.__setattr__(self, "values", tuple(self.values))


class Settings(TypedDict, total=False):
    """docs/generation.md describes each."""

    draft: Model | Drafter | None
    num_draft: int
    verifier: Verifier | str
    max_new_tokens: int | PerPrompt[int]
    temperature: float | PerPrompt[float]
    top_k: int | PerPrompt[int | None] | None
    top_p: float | PerPrompt[float | None] | None
    stop_tokens: Sequence[int] | PerPrompt[Sequence[int] | None] | None
    top_logprobs: int
    seed: int | PerPrompt[int | None] | None


_SHARED = "draft", "num_draft", "verifier", "top_logprobs"
_NUMBERS = "max_new_tokens", "temperature", "top_k", "top_p"


def check_names(settings: Mapping[str, Any], prompts: int) -> None:
    """Refuses an unknown option, and a `PerPrompt` that does not fit."""
    known = list(Settings.__annotations__)
    for name, value in settings.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The options: {', '.join(known)}."
            raise OptionError(f"There is no option {name}. {hint}")
        if isinstance(value, PerPrompt) and name in _SHARED:
            raise OptionError(f"{name} is shared by a batch, so it cannot be PerPrompt.")
        if isinstance(value, PerPrompt) and len(value.values) != prompts:
            raise OptionError(f"{name} has {len(value.values)} values for {prompts} prompts.")


def row_options(settings: Mapping[str, Any], index: int, target: Any) -> Options:
    """The checked options of one prompt."""
    row = {name: _value(value, index) for name, value in settings.items()}
    for name in _NUMBERS:
        if isinstance(value := row.get(name), list | tuple | set) or getattr(value, "ndim", False):
            raise OptionError(f"{name} takes one number. Use specjax.PerPrompt for one a prompt.")
    given = {name: row[name] for name in (*_NUMBERS, "num_draft", "top_logprobs") if name in row}
    return Options(**given, stop_tokens=_stop_tokens(row.get("stop_tokens"), target)).checked()


def row_key(settings: Mapping[str, Any], index: int) -> np.ndarray:
    """The data of one prompt's key. A prompt with a seed of its own gets what it would alone."""
    given = settings.get("seed")
    seed = _value(given, index)
    if seed is not None and not (is_whole(seed) and seed >= 0):
        raise OptionError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    stream = 0 if isinstance(given, PerPrompt) else index
    return np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(2)


def _value(value: Any, index: int) -> Any:
    return value.values[index] if isinstance(value, PerPrompt) else value


def _stop_tokens(given: Any, target: Any) -> list[int]:
    if given is None:
        return list(getattr(target, "stop_tokens", ()))
    given = given.tolist() if hasattr(given, "tolist") else given
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(is_whole(token) and 0 <= token < target.vocab_size for token in ids):
        raise OptionError(
            f"stop_tokens must be token ids from 0 to {target.vocab_size - 1}, not {given!r}."
        )
    return ids
