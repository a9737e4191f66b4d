"""A checkpoint's tokenizer, with its chat template."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers

from specjax.errors import PromptError
from specjax.text import chat
from specjax.text.spelling import spellings


class Tokenizer:
    """Text to ids and back. Two that were read from the same contents are equal."""

    def __init__(
        self,
        definition: str,
        templates: Mapping[str, str],
        special: Mapping[str, str],
        added: Mapping[str, Any] | None = None,
    ) -> None:
        """`added` are tokens by id, which the definition may lack."""
        whole = json.loads(definition) | {"truncation": None, "padding": None}
        extra = _missing(whole.setdefault("added_tokens", []), added or {})
        whole["added_tokens"] += extra
        self._tokenizer = _build(whole)
        for token in extra:
            if self._vocabulary.get(token["id"]) != token["content"]:
                raise ValueError(f"it has no id {token['id']} for {token['content']!r}")
        self._decoder = json.dumps(whole.get("decoder"))
        self._literal = {t["id"]: not t.get("special") for t in whole["added_tokens"]}
        self._templates, self._special = dict(templates), dict(special)
        self.digest = hashlib.sha256(f"{definition}{templates}{special}{extra}".encode()).digest()
        self.chat_template = templates.get("default")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def encode(
        self, prompt: str | chat.Messages, template_args: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids of raw text, or of messages under the chat template."""
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=True)
        if self.chat_template is None:
            raise PromptError("This model has no chat template. Give the prompt as a string.")
        text = chat.render(self._templates, prompt, self._special, template_args)
        return self._encode(text, add_special_tokens=False)

    def encode_continuation(self, text: str) -> list[int]:
        """The usual ids of text that follows a prompt. A model may have sampled others."""
        ids = self._encode(text, add_special_tokens=False)
        if text.startswith(" ") and self.decode_continuation(ids) == f" {text}":
            return self._encode(text[1:], add_special_tokens=False)  # SentencePiece adds a space
        return ids

    def decode_continuation(self, tokens: Sequence[int]) -> str:
        """As it reads after some text, since SentencePiece's decoder drops a text's first space."""
        return self.decode([*self._anchor, *tokens]).removeprefix(self.decode(self._anchor))

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of ids, special tokens included."""
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The id of its own `eos_token`, if it names one."""
        return tuple(i for i, t in self._vocabulary.items() if t == self._special.get("eos_token"))

    @functools.cached_property
    def spellings(self) -> dict[int, bytes]:
        """The bytes that each id adds to a text. Special tokens are left out."""
        return spellings(self._vocabulary, self._literal, self._decoder)

    def conflict_with(self, other: "Tokenizer") -> tuple[int, str, str] | None:
        """The first id that is another token there. Added tokens may have been renamed."""
        if self == other:
            return None
        mine, theirs = self._vocabulary, other._vocabulary
        renamed = self._added & other._added
        differing = [i for i, token in mine.items() if theirs.get(i, token) != token]
        first = min((i for i in differing if i not in renamed), default=None)
        return None if first is None else (first, mine[first], theirs[first])

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return self._encode("a", add_special_tokens=False)

    @functools.cached_property
    def _vocabulary(self) -> dict[int, str]:
        return {i: token for token, i in self._tokenizer.get_vocab().items()}

    @property
    def _added(self) -> set[int]:
        added = getattr(self._tokenizer, "added_tokens", None)
        return set(self._tokenizer.get_added_tokens_decoder() if added is None else added)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"The prompt is not valid Unicode at offset {error.start}.") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


class TextStream:
    """Decodes tokens as they come, holding back a character until all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._held: list[int] = []
        self._given = 0  # characters of the held tokens that have gone out
        self._restart()

    def _restart(self) -> None:
        self._step = _stepper(self._tokenizer._tokenizer)
        for token in self._tokenizer._anchor:
            self._step(token)

    def push(self, token: int) -> str:
        """The text that this token completes."""
        self._held.append(token)
        try:
            text = self._step(token)
        except Exception:  # `tokenizers` raises nothing narrower.
            # With byte fallback, a stray byte spoils the valid bytes before it, which have gone.
            return self.flush()
        if text is None:  # a token may hold whole characters before its broken one
            text = self._held_text().rstrip("\N{REPLACEMENT CHARACTER}")[self._given :]
            self._given += len(text)
            return text
        return self._release(text)

    def flush(self) -> str:
        """What was held back, now that nothing will complete it."""
        self._restart()
        return self._release(self._held_text())

    def _held_text(self) -> str:
        return self._tokenizer.decode_continuation(self._held)

    def _release(self, text: str) -> str:
        given, self._given, self._held = self._given, 0, []
        return text[given:]


def _missing(defined: list[Any], added: Mapping[str, Any]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    ids = sorted(set(map(int, added)) - {token["id"] for token in defined})
    return [flags | added[str(i)] | {"id": i} for i in ids]


def _build(definition: dict[str, Any]) -> Any:
    """`tokenizers` 1.0 compiles before it encodes, but transformers needs an older one."""
    built: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return built.compile() if hasattr(built, "compile") else built


def _stepper(tokenizer: Any) -> Callable[[int], str | None]:
    if hasattr(tokenizer, "decode_stream"):
        return tokenizer.decode_stream(skip_special_tokens=False).step
    decoders: Any = tokenizers.decoders
    return functools.partial(decoders.DecodeStream(skip_special_tokens=False).step, tokenizer)
