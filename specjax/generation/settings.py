"""The keyword options of generation, checked and shared out among the prompts."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

import numpy as np

from specjax.constraints import Constraint
from specjax.decode.inputs import LOSSY_POLICY, check_bias, check_tree
from specjax.draft.choice import Choice
from specjax.errors import OptionError
from specjax.generation.cache import PromptCache, RowCache
from specjax.generation.policies import AUTO, POLICIES
from specjax.models import Target
from specjax.models.model import Description
from specjax.policies import DraftPolicy
from specjax.sampling import Options
from specjax.sampling.options import NUMBERS
from specjax.sampling.values import check_whole, is_whole
from specjax.verify import Verifier, verifier

T = TypeVar("T")

Described = Target | Description
"""A model, or what is known of one before its weights are read."""


@dataclass(frozen=True)
class PerPrompt(Generic[T]):
    """Gives each prompt of a batch its own value of an option.

    Args:
        values: One for each prompt, in order.

    Raises:
        OptionError: If `values` is not a list or the like.

    Examples:
        >>> import specjax
        >>> target, budgets = specjax.testing.toy_model(0), specjax.PerPrompt([2, 5])
        >>> outs = specjax.generate_batch(target, [[0], [1]], max_new_tokens=budgets)
        >>> [len(out.tokens) for out in outs]
        [2, 5]
    """

    values: Sequence[T]

    def __post_init__(self) -> None:
        if not isinstance(self.values, Iterable) or isinstance(self.values, str):
            raise OptionError(f"PerPrompt takes a list of values, not {self.values!r}.")
        object.__setattr__(self, "values", tuple(self.values))


class Settings(TypedDict, total=False):
    """The keyword options. The docstring of `generate` describes each."""

    draft: Choice
    num_draft: int | str | DraftPolicy
    tree: int | None
    verifier: Verifier | str
    max_new_tokens: int | PerPrompt[int]
    min_new_tokens: int | PerPrompt[int]
    temperature: float | PerPrompt[float]
    top_k: int | PerPrompt[int | None] | None
    top_p: float | PerPrompt[float | None] | None
    min_p: float | PerPrompt[float | None] | None
    repetition_penalty: float | PerPrompt[float]
    presence_penalty: float | PerPrompt[float]
    frequency_penalty: float | PerPrompt[float]
    logit_bias: Mapping[int, float] | PerPrompt[Mapping[int, float] | None] | None
    stop: str | Sequence[str] | PerPrompt[str | Sequence[str] | None] | None
    stop_tokens: Sequence[int] | PerPrompt[Sequence[int] | None] | None
    json_schema: Mapping[str, Any] | type | PerPrompt[Any] | None
    regex: str | PerPrompt[str | None] | None
    top_logprobs: int
    seed: int | PerPrompt[int | None] | None
    template_args: Mapping[str, Any] | PerPrompt[Mapping[str, Any] | None] | None
    continue_final_message: bool | PerPrompt[bool]
    allow_special: bool | PerPrompt[bool]
    cache: PromptCache | None
    constraint: Constraint | PerPrompt[Constraint | None] | None


_SHARED = "draft", "num_draft", "tree", "verifier", "top_logprobs", "cache"


def check_names(settings: Mapping[str, Any], prompts: int) -> None:
    """Refuses an unknown option, and a `PerPrompt` that does not fit."""
    known = list(Settings.__annotations__)
    for name, value in settings.items():
        if name not in known:
            close = ["num_draft"] if name == "policy" else difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The options: {', '.join(known)}."
            raise OptionError(f"There is no option {name}. {hint}")
        if isinstance(value, PerPrompt) and name in _SHARED:
            raise OptionError(f"{name} is shared by a batch, so it cannot be PerPrompt.")
        if isinstance(value, PerPrompt) and len(value.values) != prompts:
            raise OptionError(f"{name} has {len(value.values)} values for {prompts} prompts.")
    if not isinstance(cache := settings.get("cache"), PromptCache | None):
        raise OptionError(f"cache must be a specjax.PromptCache, not {cache!r:.80}.")
    if cache and prompts > 1 and not isinstance(cache, RowCache):
        raise OptionError("A cache follows one conversation. Give it to generate or stream.")


def chosen_policy(settings: Mapping[str, Any]) -> DraftPolicy | str | None:
    """The policy or the policy's name that `num_draft` holds. None if it holds anything else."""
    choice = settings.get("num_draft", default_num_draft(settings))
    if not (isinstance(choice, DraftPolicy) or (isinstance(choice, str) and choice in POLICIES)):
        return None
    if is_lossy(settings):
        raise OptionError(
            f'{LOSSY_POLICY} It cannot be "auto" or another policy: give a number, or leave it out '
            f"for {Options.num_draft}."
        )
    return choice


def is_lossy(settings: Mapping[str, Any]) -> bool:
    return not verifier(settings.get("verifier", "block")).exact


def default_num_draft(settings: Mapping[str, Any]) -> int | str:
    return Options.num_draft if is_lossy(settings) else AUTO


def row_settings(settings: Mapping[str, Any], index: int) -> dict[str, Any]:
    """The values of one prompt."""
    return {name: _value(value, index) for name, value in settings.items()}


def row_options(row: Mapping[str, Any], target: Described) -> Options:
    """The checked options of one prompt."""
    for name in NUMBERS:
        if isinstance(value := row.get(name), list | tuple | set) or getattr(value, "ndim", False):
            raise OptionError(f"{name} takes one number. Use specjax.PerPrompt for one a prompt.")
    names = *NUMBERS, "logit_bias", "num_draft", "top_logprobs", "tree"
    given = {name: row[name] for name in names if name in row}
    if chosen_policy(row):
        given.pop("num_draft", None)
    options = Options(**given, stop_tokens=_stop_tokens(row.get("stop_tokens"), target)).checked()
    check_bias(options, target.vocab_size)
    if options.tree:
        check_tree(target, verifier(row.get("verifier", "block")))
    _check_possible(options, target.vocab_size)
    return options


def end_tokens(options: Options) -> tuple[int, ...]:
    """The ids of one prompt's `stop_tokens`, without their padding."""
    return tuple(options.stop_tokens[options.stop_tokens >= 0].tolist())


def row_stop(row: Mapping[str, Any], target: Described) -> tuple[str, ...]:
    """The stop strings of one prompt."""
    given = () if row.get("stop") is None else row["stop"]
    stops = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise OptionError(f"stop must be a string or a list of them, none empty, not {given!r}.")
    if stops and target.tokenizer is None:
        raise OptionError("This model has no tokenizer.json, so no stop strings. Use stop_tokens.")
    return stops


def row_key(settings: Mapping[str, Any], index: int, sample: int = 0) -> np.ndarray:
    """The data of one sample's key. A prompt with a seed of its own gets what it would alone."""
    given = settings.get("seed")
    seed = _value(given, index)
    check_whole("seed", 0 if seed is None else seed, least=0)
    stream = 0 if isinstance(given, PerPrompt) else index
    path = (stream, sample) if sample else (stream,)  # so the first sample does not depend on n
    return np.random.SeedSequence(seed, spawn_key=path).generate_state(2)


def _value(value: T | PerPrompt[T], index: int) -> T:
    return value.values[index] if isinstance(value, PerPrompt) else value


def _stop_tokens(given: object, target: Described) -> list[int]:
    if given is None:
        return list(target.stop_tokens)
    given = given.tolist() if hasattr(given, "tolist") else given
    ids: list = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(is_whole(token) and 0 <= token < target.vocab_size for token in ids):
        raise OptionError(
            f"stop_tokens must be token ids from 0 to {target.vocab_size - 1}, not {given!r}."
        )
    return ids


def _check_possible(options: Options, vocab_size: int) -> None:
    if (least := options.min_new_tokens) > options.max_new_tokens:
        raise OptionError(
            f"min_new_tokens is {least}, but max_new_tokens is only {options.max_new_tokens}."
        )
    tokens, amounts = options.logit_bias
    banned = {*tokens[amounts == -np.inf], *(options.stop_tokens if least else ())}
    if len(banned - {-1}) >= vocab_size:
        raise OptionError("logit_bias leaves no token to choose. Ban fewer.")
