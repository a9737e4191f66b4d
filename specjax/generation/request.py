"""A prompt made ready for a slot. Nothing here needs a model's weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from specjax.errors import PromptError
from specjax.generation.settings import check_names, row_key, row_options
from specjax.sampling import Options
from specjax.text.chat import Messages

Prompt = str | Messages | Sequence[int] | np.ndarray | Array


class Request(NamedTuple):
    tokens: np.ndarray
    options: Options
    key: np.ndarray


def prepare(target: Any, prompts: Sequence[Prompt], settings: Mapping[str, Any]) -> list[Request]:
    """Checks every prompt and option. `target` is a model, or just its `Description`."""
    check_names(settings, len(prompts))
    requests = []
    for index, prompt in enumerate(prompts):
        try:
            tokens = encode(target, prompt)
        except PromptError as error:
            raise PromptError(f"Prompt {index}: {error}" if prompts[1:] else str(error)) from None
        options = row_options(settings, index, target)
        requests.append(Request(tokens, options, row_key(settings, index)))
    return requests


def encode(target: Any, prompt: Prompt, fit: bool = True) -> np.ndarray:
    """The ids of raw text, of chat messages or of ids. To `fit`, they leave room for one more."""
    tokens = _ids(target, prompt)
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


def _ids(target: Any, prompt: Any) -> list[int]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    items: Any = prompt if isinstance(prompt, list | tuple) else [None]
    if isinstance(prompt, str) or (items and all(isinstance(item, Mapping) for item in items)):
        return _tokenize(target, prompt)
    items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    if all(type(item) is int for item in items):
        return items
    raise PromptError(
        f"A prompt is a string, a list of chat messages or a list of ids, not {prompt!r:.80}. "
        "generate takes one such prompt, and generate_batch a list of them."
    )


def _tokenize(target: Any, prompt: str | Messages) -> list[int]:
    if (tokenizer := getattr(target, "tokenizer", None)) is None:
        raise PromptError("This model has no tokenizer.json. Give the prompt as token ids.")
    # A start token or a template would make something of nothing.
    texts = [prompt] if isinstance(prompt, str) else [turn.get("content") for turn in prompt]
    return [] if all(text == "" for text in texts) else tokenizer.encode(prompt)
