"""How one tokenizer spells each token of another."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from specjax.text.tokenizer import Tokenizer

NONE = -1
LONGEST = 7
"""A spelling keeps its last 7 pieces. Longer ones are rare: rules, indents and other scripts."""


class Respelling(NamedTuple):
    """For each of the target's ids, the draft's."""

    pieces: Int[np.ndarray, "vocab longest"]
    """The draft's own spelling of the token, after as many `NONE` as fill the row."""
    twins: Int[np.ndarray, " vocab"]
    """The draft's one token of the same bytes, or `NONE`. No two tokens have the same twin."""
    start: Int[np.ndarray, ""]
    """What the draft expects before any text, or `NONE`."""


@functools.lru_cache(4)  # Making one takes seconds, and every call of `generate` asks for it.
def respelling(target: Tokenizer, draft: Tokenizer, vocab_size: int) -> Respelling:
    """Special tokens have no bytes. They are twins if they have the same name or the same role."""
    by_bytes = {draft.spellings[i]: i for i in _raw_bytes_first(draft.spellings, draft)}
    named = {name.encode(): i for i, name in draft.added_tokens.items()}
    texts = {i: name.encode() for i, name in target.added_tokens.items()} | target.spellings
    special = target.added_tokens.keys() - target.spellings.keys()
    roles = dict(zip(target.end_tokens, draft.end_tokens, strict=False))
    roles |= dict(zip(target.opening_tokens, draft.opening_tokens, strict=False))
    pieces = np.full((vocab_size, LONGEST), NONE, np.int32)
    pieces[:, -1] = 0  # an id that only pads the vocabulary still takes a place in the draft's text
    owners: dict[int, int] = {}
    for token in _raw_bytes_first((i for i in texts if i < vocab_size), target):
        twin = (named if token in special else by_bytes).get(texts[token], roles.get(token))
        if twin is not None:
            owners[twin] = token
        spelt = [twin] if twin is not None else _spell(texts[token], draft, by_bytes)[-LONGEST:]
        pieces[token, LONGEST - len(spelt) :] = spelt
    twins = np.full(vocab_size, NONE, np.int32)
    twins[list(owners.values())] = list(owners)
    return Respelling(
        pieces, twins, np.array([*draft.opening_tokens, NONE], np.int32)[:1].squeeze()
    )


def _raw_bytes_first(ids: Iterable[int], tokenizer: Tokenizer) -> list[int]:
    """Of two ids with the same bytes, the one that the model really writes then comes last."""
    return sorted(ids, key=lambda token: (token not in tokenizer.raw_bytes, token))


def _spell(text: bytes, draft: Tokenizer, by_bytes: Mapping[bytes, int]) -> list[int]:
    """As the draft's tokenizer would, or else by the longest tokens that fit.

    A tokenizer cannot take part of a character, and SentencePiece adds a space to part of a word.
    """
    own = draft.encode_continuation(text.decode(errors="replace"))
    if b"".join(draft.spellings.get(token, b"") for token in own) == text:
        return own
    pieces = []
    while text:
        size = next((n for n in range(len(text), 1, -1) if text[:n] in by_bytes), 1)
        pieces += [by_bytes[text[:size]]] if text[:size] in by_bytes else []
        text = text[size:]
    return pieces
