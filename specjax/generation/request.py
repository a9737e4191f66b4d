"""A prompt made ready for a row. Nothing here needs a model's weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from specjax.constraints import Constraint
from specjax.errors import OptionError, PromptError, located
from specjax.generation import constraints, reasoning, settings
from specjax.generation.settings import Described, PerPrompt
from specjax.models import Model, as_target
from specjax.models.model import Description
from specjax.sampling import Options
from specjax.sampling.values import is_whole
from specjax.text.chat import ChatOptions
from specjax.text.messages import Messages, is_message

Prompt = str | Messages | Sequence[int] | np.ndarray | Array

_MOST_CHARACTERS_A_TOKEN = 256
"""Real tokens have at most about half that, so a longer text is refused before it is encoded."""
_DUE_AT_ONCE = 8
"""The first prompts start at once, so nothing is gained by putting off their grammars."""
_MOST_SAMPLES = 2**16
"""Far more samples of one prompt than any training or evaluation draws."""


class Request(NamedTuple):
    tokens: np.ndarray
    options: Options
    key: np.ndarray
    stop: tuple[str, ...]
    constraint: Constraint | None = None
    skips_space: bool = False
    """Whether a space at the start of the new text is to be left out."""
    compile_grammar: Callable[[], tuple[Constraint, bool]] | None = None
    """Until the request is due: gives its `constraint` and `skips_space`."""

    def due(self) -> "Request":
        """The request with its grammar compiled. Raises `OptionError` if that is too large."""
        if self.compile_grammar is None:
            return self
        constraint, skips_space = self.compile_grammar()
        return self._replace(constraint=constraint, skips_space=skips_space, compile_grammar=None)


def prepare(
    model: Model | Description,
    prompts: Sequence[Prompt],
    given: Mapping[str, Any],
    sources: Sequence[str] | None = None,
    *,
    n: int = 1,
    due: int = _DUE_AT_ONCE,
) -> list[Request]:
    """Checks every prompt and option. A model's `Description` is enough for that.

    `sources` say where each prompt is from, for errors. Each prompt gives `n` requests. Only the
    grammars of the first `due` prompts are compiled, since the others' tables would all be held.
    """
    if not (is_whole(n) and 1 <= n <= _MOST_SAMPLES):
        raise OptionError(f"n must be a whole number from 1 to {_MOST_SAMPLES}, not {n!r:.80}.")
    target = _described(model)
    settings.check_names(given, len(prompts))
    varied = {name for name, value in given.items() if isinstance(value, PerPrompt)}
    varied -= {"seed", *ChatOptions._fields}
    own_options = varied - {"stop", *constraints.OPTIONS}
    shared = None if own_options else settings.row_options(given, target)
    requests = []
    for index, prompt in enumerate(prompts):
        row = settings.row_settings(given, index)
        place = sources[index] if sources else f"Prompt {index}" if len(prompts) > 1 else None
        with located(place):
            tokens = encode(model, prompt, chat := ChatOptions.of(row, prompt))
            options = shared or settings.row_options(row, target)
            keys = [settings.row_key(given, index, sample) for sample in range(n)]
            request = Request(tokens, options, keys[0], settings.row_stop(row, target))
            if index == 0 or varied:  # checking a constraint traces it, so a shared one is kept
                make = constraints.constraint_maker(row, target, options, for_later=index >= due)
            if make is not None:
                phase = reasoning.first_phase(target, prompt, tokens, chat)
                later = functools.partial(_constrain, make, target, options, phase, place)
                request = request._replace(compile_grammar=later)
        if index < due or row.get("constraint") is not None:
            request = request.due()
        requests += [request._replace(key=key) for key in keys]
    return requests


def _constrain(
    make: Callable[[], Constraint],
    target: Described,
    options: Options,
    phase: int,
    place: str | None,
) -> tuple[Constraint, bool]:
    with located(place):
        made = make()
        return reasoning.held_back(made, target, options, phase), reasoning.skips_space(made, phase)


def encode(
    model: Model | Description, prompt: Prompt, chat: ChatOptions | None = None, fit: bool = True
) -> np.ndarray:
    """The ids of raw text, of chat messages or of ids. To `fit`, they leave room for one more."""
    target = _described(model)
    tokens = _ids(target, prompt, chat or ChatOptions(), fit)
    if not len(tokens):
        raise PromptError("The prompt is empty. Give at least one token.")
    if fit and len(tokens) >= target.context_length:
        raise PromptError(
            f"The prompt has {len(tokens)} tokens, which leaves no room in the model's context of "
            f"{target.context_length}. Shorten it."
        )
    for token in min(tokens), max(tokens):
        if not 0 <= token < target.vocab_size:
            raise PromptError(
                f"The prompt has the id {token}, but the model's are 0 to {target.vocab_size - 1}."
            )
    return np.array(tokens, np.int32)


def _described(model: Model | Description) -> Described:
    return model if isinstance(model, Description) else as_target(model)


def _ids(target: Described, given: Prompt, chat: ChatOptions, fit: bool) -> list[int]:
    chat.check()
    prompt = given.tolist() if hasattr(given, "tolist") else given
    items: list = list(prompt) if isinstance(prompt, list | tuple) else [None]
    if items and all(map(is_message, items)):
        return _tokenize(target, items, chat, fit)
    for name in "template_args", "continue_final_message":
        if getattr(chat, name):
            raise OptionError(f"{name} is for chat messages, not for raw text or ids.")
    if isinstance(prompt, str):  # a start token would make something of nothing
        return _tokenize(target, prompt, chat, fit) if prompt else []
    items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    if all(type(item) is int for item in items):
        return items
    raise PromptError(
        f"A prompt is a string, a list of chat messages or a list of ids, not {prompt!r:.80}. "
        "generate takes one such prompt, and generate_batch a list of them."
    )


def _tokenize(target: Described, prompt: str | Messages, chat: ChatOptions, fit: bool) -> list[int]:
    if (tokenizer := target.tokenizer) is None:
        raise PromptError("This model has no tokenizer.json. Give the prompt as token ids.")
    texts = [prompt] if isinstance(prompt, str) else [dict(turn).get("content") for turn in prompt]
    size = sum(len(text) for text in texts if isinstance(text, str))
    if fit and size > _MOST_CHARACTERS_A_TOKEN * target.context_length:
        raise PromptError(
            f"The prompt has {size:,} characters, far more than the model's context of "
            f"{target.context_length} tokens can hold. Shorten it."
        )
    return tokenizer.encode(prompt, **chat._asdict())
