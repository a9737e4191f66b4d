"""Checks records of completions and turns them into tokens, without a model's weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from specjax.errors import OptionError, PromptError, located
from specjax.generation.request import Request, encode, prepare
from specjax.generation.settings import Described
from specjax.measure.auditing.records import Entries, is_free_text
from specjax.sampling.options import NUMBERS

_OPTIONS = {*NUMBERS, "logit_bias", "stop", "stop_tokens", "template_args"} - {"max_new_tokens"}
_UNMODELLED = {"repeat_penalty": 1, "typical_p": 1, "mirostat": 0, "dry_multiplier": 0}
"""Other engines' options that change the distribution, and the values that turn them off."""
_LOST_BYTE = "\N{REPLACEMENT CHARACTER}"
_NO_BUDGET = 2**31 - 1
"""The largest int32. The audit does not test where a completion ends, so it claims no budget."""


class Sampler(NamedTuple):
    """A temperature and filters. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __str__(self) -> str:
        filters = [f for f in self._fields[1:] if getattr(self, f) != self._field_defaults[f]]
        named = (f"{name} {getattr(self, name):.3g}" for name in ["temperature", *filters])
        return ", ".join(named)


class Claim(NamedTuple):
    """One completion, and how it is said to have been made."""

    request: Request
    sampler: Sampler
    tokens: np.ndarray
    from_text: bool
    """Whether the tokens were encoded from text, and so may differ from those sampled."""
    prompt_differs: bool
    """Whether the provider counted another number of tokens in the prompt."""


def read_claims(target: Described, records: Entries) -> list[Claim]:
    """The claim of each record that holds free text. An error names the record at fault."""
    claims = []
    for place, record in records:
        with located(place):
            claims += [_claim(target, record)] if is_free_text(record) else []
    return claims


def _claim(target: Described, record: Mapping[str, Any]) -> Claim:
    given = {name: value for name, value in record.items() if value is not None}
    if ("prompt" in given) == ("messages" in given):
        raise PromptError("a record needs either 'prompt' or 'messages'.")
    for name, off in _UNMODELLED.items():
        if given.get(name, off) != off:
            raise OptionError(f"the audit cannot allow for {name}. Collect completions without it.")
    options = {"temperature": 1.0} | {name: given[name] for name in _OPTIONS & given.keys()}
    options |= {"top_k": 0} if options.get("top_k") == -1 else {}  # vLLM's way to say off
    options |= {"max_new_tokens": _NO_BUDGET}
    (request,) = prepare(target, [given["prompt" if "prompt" in given else "messages"]], options)
    tokens, from_text = _output_ids(target, given)
    if (size := len(request.tokens) + len(tokens)) > target.context_length:
        raise PromptError(
            f"the prompt and completion have {size} tokens, more than the model's context of "
            f"{target.context_length}."
        )
    # Seven digits undo float32's rounding, so that 0.7 is reported as 0.7.
    values = (float(f"{getattr(request.options, name):.7g}") for name in Sampler._fields)
    temperature, top_k, top_p, min_p = values
    sampler = Sampler(temperature, int(top_k), top_p, min_p) if temperature else Sampler(0.0)
    counted = given.get("prompt_tokens", len(request.tokens))
    return Claim(request, sampler, tokens, from_text, counted != len(request.tokens))


def _output_ids(target: Described, given: Mapping[str, Any]) -> tuple[np.ndarray, bool]:
    """The completion's ids, and whether they had to be encoded from its text.

    The record's own ids are used if they spell its text. Text is read up to its first lost byte.
    """
    text, ids, tokenizer = given.get("completion"), given.get("tokens"), target.tokenizer
    if not isinstance(text, str | None) or (text is None and ids is None):
        raise PromptError("a record needs 'completion' (text) or 'tokens' (a list of ids).")
    whole = (text or "").partition(_LOST_BYTE)[0]
    if ids is not None:
        tokens = _ids(target, ids)
        # The text may have been trimmed, or cut at a stop string.
        if not (whole and tokenizer) or whole.strip() in tokenizer.decode(tokens.tolist()):
            return tokens, False
    if tokenizer is None:
        raise PromptError("this model has no tokenizer.json, so a record needs 'tokens'.")
    return _ids(target, tokenizer.encode_continuation(whole)), True


def _ids(target: Described, ids: object) -> np.ndarray:
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(listed, list | tuple) or not all(type(i) is int for i in listed):
        raise PromptError(f"'tokens' must be a list of ids, not {ids!r:.60}.")
    try:
        return encode(target, listed, fit=False) if listed else np.zeros(0, np.int32)
    except PromptError as error:
        raise PromptError(str(error).replace("The prompt", "the completion")) from None
