"""The prompts of a run: the user's, or ones that the target writes."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from specjax.distill.data.rendering import as_sample, has_reply
from specjax.distill.data.shard import Sample
from specjax.distill.settings import Settings
from specjax.errors import ModelError, OptionError, PromptError, located
from specjax.generation import generate_batch
from specjax.generation.request import Prompt, encode
from specjax.models.model import Description, Pretrained
from specjax.text.chat import ChatOptions, as_chat, common_length
from specjax.text.messages import is_message
from specjax.text.prompts import Example, as_example, read_prompts

Source = str | Path | Iterable[Prompt | Mapping[str, Any]]

_LONGEST_PROMPT = 0.75
"""The share of a row that a prompt may take. A longer one leaves too little room for a response."""
_HELD_OUT_ONE_IN = 5
"""At most one entry in so many is held out, so that a short list keeps most for training."""
_LONGEST_TURN, _DOCUMENT_OPENING = 96, 8
"""The tokens that a target writes as its own prompt: a user's turn, or the start of a document."""
_TEXT_OPENING = 32
"""The most tokens of a held-out plain text that serve as its prompt."""


@dataclass(frozen=True)
class UserPrompts:
    """The user's entries as tokens, without repeats, in an order that only their content decides.

    A sample has a response only when the run trains on given text.
    """

    training: list[Sample]
    held_out: list[np.ndarray]
    digest: str
    remarks: list[str]
    """What was skipped or cut, for the user."""


def read(
    source: Source | None,
    target: Description,
    settings: Settings,
    field: str | None,
    raw: bool,
) -> UserPrompts | None:
    """Tokenises the user's prompts, and sets some aside to be held out.

    With no prompts, it only checks that the options suit those that the target will write.
    """
    chat = ChatOptions.of(vars(settings))
    if source is None:
        is_chat = target.tokenizer and target.tokenizer.chat_template
        encode(target, as_chat("Hello") if is_chat else [0], chat, fit=False)
        return None
    samples, too_long, cut, bare = dict[bytes, Sample](), 0, 0, 0
    with_replies = settings.data == "text"
    for example in _examples(source, field, with_replies):
        with located(example.source):
            sample = as_sample(example, target, chat, raw, with_replies)
        if sample.start > settings.sequence_length * _LONGEST_PROMPT:
            too_long += 1
            continue
        cut += len(sample.tokens) > settings.sequence_length
        bare += with_replies and not has_reply(example)
        sample = sample._replace(tokens=sample.tokens[: settings.sequence_length])
        parts = sample.prompt, sample.tokens
        samples[b"".join(hashlib.sha256(part.tobytes()).digest() for part in parts)] = sample
    order = sorted(samples)
    held_out, training = _split([samples[key] for key in order], settings.held_out)
    if not training:
        raise PromptError(
            "Training needs at least two different prompts, one of them to hold out. "
            + (f"{too_long} were too long: raise sequence_length." if too_long else "Give more.")
        )
    counts = {
        "Prompts skipped as too long for sequence_length": too_long,
        "Entries cut off at sequence_length": cut,
        "Entries with no response, trained on as plain text": bare,
    }
    remarks = [f"{what}: {count}." for what, count in counts.items() if count]
    digest = hashlib.sha256(b"".join(order)).hexdigest()[:16]
    return UserPrompts(training, held_out, digest, remarks)


def write_prompts(
    target: Pretrained, count: int, settings: Settings, **options: Any
) -> list[np.ndarray]:
    """Has the target write `count` prompts under these `options`, and returns the usable ones.

    A chat model writes the user's turn, from the opening that its template gives every chat. Any
    other model writes the start of a document.
    """
    tokenizer = target.tokenizer
    assert tokenizer is not None

    def asking(text: str) -> list[int]:
        return tokenizer.encode(
            as_chat(text), settings.template_args, allow_special=settings.allow_special
        )

    if is_chat := bool(tokenizer.chat_template):
        one, other = asking("A"), asking("b")
        opening = one[: common_length(one, other)]
    else:
        opening = tokenizer.encode("") or list(target.stop_tokens[:1])
    length = min(_LONGEST_TURN, settings.sequence_length // 5) if is_chat else _DOCUMENT_OPENING
    asked = [opening or tokenizer.encode("\n")] * count
    written = generate_batch(
        target,
        asked,
        batch_size=settings.writing_batch_size,
        temperature=1.0,
        max_new_tokens=length,
        **options,
    )
    prompts = [
        asking(out.text.strip()) if is_chat else opening + out.tokens
        for out in written
        if out.text.strip()
    ]
    if usable := [np.array(p, np.int32) for p in prompts if len(p) < settings.sequence_length]:
        return usable
    raise ModelError(f"{target.name} wrote no usable prompts of its own. Give it some: --prompts.")


def _examples(source: Source, field: str | None, with_replies: bool) -> Iterator[Example]:
    """An item of a list is a prompt as `generate` takes it, or an entry as a file has it."""
    if isinstance(source, str | Path):
        yield from read_prompts(source, field)
        return
    if not isinstance(source, Iterable):
        raise OptionError(f"prompts must be a file or a list of prompts, not {source!r}.")
    for index, item in enumerate(source):
        is_chat = isinstance(item, list | tuple) and item and all(map(is_message, item))
        entry = {"messages": list(item)} if is_chat and with_replies else item
        with located(place := f"Prompt {index}"):
            if isinstance(entry, Mapping):
                yield as_example(dict(entry), field if entry is item else None, place)
            else:
                yield Example(cast(str, item), None, place)


def _split(samples: Sequence[Sample], most: int) -> tuple[list[np.ndarray], list[Sample]]:
    """Holds out up to a fifth of the entries, and with them any other answer to their prompts."""

    def prompt(sample: Sample) -> np.ndarray:
        plain = sample.start == 1 and len(sample.tokens) > 1  # text is prompted by its opening
        end = min(_TEXT_OPENING, len(sample.tokens) // 2) if plain else sample.start
        return sample.tokens[:end]

    count = min(most, len(samples) // _HELD_OUT_ONE_IN or 1)
    held = {prompt(s).tobytes(): prompt(s) for s in samples[:count]}
    return list(held.values()), [s for s in samples if prompt(s).tobytes() not in held]
