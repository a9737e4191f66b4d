"""A checkpoint's tokenizer, with its chat template."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import tokenizers

from specjax.errors import PromptError
from specjax.text.chat import ChatOptions
from specjax.text.chat_encoder import ChatEncoder
from specjax.text.control import ControlTokens
from specjax.text.messages import Messages
from specjax.text.reasoning import Markers, markers_in
from specjax.text.spelling import RAW_BYTE, spellings

_UNCUT = {"truncation": None, "padding": None}
"""A tokenizer.json may have been saved with the settings of some training run."""


class Conflict(NamedTuple):
    """An id that stands for different tokens in two tokenizers."""

    id: int
    token: str
    other_token: str


class Tokenizer:
    """Turns text into token ids and back. `specjax.load` gives each model its `tokenizer`.

    It wraps the checkpoint's tokenizer.json, and renders chat templates as transformers does. Two
    tokenizers with the same contents are equal.

    Attributes:
        chat_template: The Jinja source of the default chat template, or None if there is none.
        digest: A hash of the contents, which is part of a model's fingerprint.

    Examples:
        >>> import specjax
        >>> tokenizer = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
        >>> tokenizer.decode(tokenizer.encode("Hello"))
        'Hello'
        >>> chat = tokenizer.encode([{"role": "user", "content": "Hello"}])
        >>> "assistant" in tokenizer.decode(chat)
        True
    """

    def __init__(
        self,
        definition: str,
        templates: Mapping[str, str],
        special: Mapping[str, str],
        added: Mapping[str, Any] | None = None,
    ) -> None:
        """Builds a tokenizer from the contents of its files.

        Args:
            definition: The text of tokenizer.json.
            templates: The chat templates by name: "default", and perhaps "tool_use".
            special: The special tokens by name, such as "eos_token".
            added: The config's `added_tokens_decoder`, which may list tokens that the definition
                lacks.
        """
        parsed = json.loads(definition) | _UNCUT
        extra = _missing_tokens(parsed.setdefault("added_tokens", []), added or {})
        parsed["added_tokens"] += extra
        self._tokenizer = _build(parsed)
        for token in extra:
            if self._vocabulary.get(token["id"]) != token["content"]:
                raise ValueError(f"it has no id {token['id']} for {token['content']!r}")
        self._definition, self._added = definition, parsed["added_tokens"]
        self._decoder = json.dumps(parsed.get("decoder"))
        self._added_is_text = {t["id"]: not t.get("special") for t in parsed["added_tokens"]}
        self._templates, self._special = dict(templates), dict(special)
        self.digest = hashlib.sha256(f"{definition}{templates}{special}{extra}".encode()).digest()
        self.chat_template = templates.get("default")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __getstate__(self) -> dict[str, Any]:
        """Pickling leaves out the chat encoder, which holds closures and is soon made again."""
        return {name: value for name, value in vars(self).items() if name != "chats"}

    def encode(
        self,
        prompt: str | Messages,
        template_args: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
        allow_special: bool = False,
        now: datetime | None = None,
    ) -> list[int]:
        """Encodes a string as it is, or chat messages through the chat template.

        Args:
            prompt: Text, which gets the special tokens that the tokenizer adds to any text, or
                messages as OpenAI's API takes them. docs/chats.md says how those are read.
            template_args: More variables for the chat template, such as `tools`.
            continue_final_message: End within the last message, which is the assistant's.
            allow_special: Let special tokens that are spelt in any message act as control
                tokens. Otherwise they are ordinary text.
            now: The time for a template that writes the date. By default the present.

        Returns:
            The token ids. Those of messages end where the assistant's next words begin.

        Raises:
            PromptError: If the text is not valid Unicode, the messages are malformed, or the chat
                template is missing, refuses them or leaves one out.
            OptionError: If the template would ignore one of `template_args`.
            ModelError: If the template is not valid Jinja, or passes a limit on time or size.
        """
        if isinstance(prompt, str):
            ids, start = self._encode(prompt, add_special_tokens=True), self.opening_tokens
            return ids[len(start) :] if ids[: 2 * len(start)] == 2 * start else ids
        options = ChatOptions(template_args, continue_final_message, allow_special, now)
        return self.chats.prompt(prompt, options)

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text that follows a prompt. A model may have written it with other tokens."""
        ids = self._encode(text, add_special_tokens=False)
        if text.startswith(" ") and self.decode_continuation(ids) == f" {text}":
            return self._encode(text[1:], add_special_tokens=False)  # SentencePiece adds a space
        return ids

    def decode_continuation(self, tokens: Sequence[int]) -> str:
        """Decodes tokens that follow other text, so that a leading space is kept."""
        prefix = self._dummy_prefix
        return self.decode([*prefix, *tokens]).removeprefix(self.decode(prefix))

    def decode(self, tokens: Sequence[int]) -> str:
        """Decodes token ids to text.

        Args:
            tokens: The ids.

        Returns:
            Their text, special tokens included. An incomplete character becomes U+FFFD.
        """
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The id of the tokenizer's `eos_token`, or nothing if it names none."""
        return tuple(i for i, t in self._vocabulary.items() if t == self._special.get("eos_token"))

    @functools.cached_property
    def start_token(self) -> int | None:
        """The id of the tokenizer's `bos_token`, if it names one."""
        spelt = self._special.get("bos_token")
        return next((i for i, token in self._vocabulary.items() if token == spelt), None)

    @functools.cached_property
    def spellings(self) -> dict[int, bytes]:
        """The bytes that each id adds to a text. Special tokens are left out."""
        return spellings(self._vocabulary, self._added_is_text, self._decoder)

    @functools.cached_property
    def raw_bytes(self) -> set[int]:
        """SentencePiece's ids for single bytes, which it writes only as a last resort."""
        return {i for i, token in self._vocabulary.items() if RAW_BYTE.fullmatch(token)}

    @functools.cached_property
    def has_dummy_space(self) -> bool:
        """Whether decoding drops a space at the start of a text, as most SentencePiece ones do."""
        words = (i for i, word in self.spellings.items() if word[:1] == b" " and word[1:].isalpha())
        return any(not self.decode([i]).startswith(" ") for i in itertools.islice(words, 1))

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each token that is not of the vocabulary proper, special or not."""
        return {token["id"]: token["content"] for token in self._added}

    @functools.cached_property
    def reasoning(self) -> Markers | None:
        """The markers of the model's reasoning, if its template or its added tokens have any."""
        added = " ".join(self.added_tokens.values())
        return markers_in("".join(self._templates.values())) or markers_in(added)

    @functools.cached_property
    def chats(self) -> ChatEncoder:
        """What `encode` hands conversations to."""
        if self.chat_template is None:
            raise PromptError("This model has no chat template. Give the prompt as a string.")
        control = ControlTokens.of(self._added, "".join(self._templates.values()))

        def make_renamed() -> Callable[[str], list[int]]:
            whole = json.loads(self._definition) | _UNCUT | {"added_tokens": self._added}
            renamed = _build(control.renamed_definition(whole))
            return lambda text: renamed.encode(text, add_special_tokens=False).ids

        encode = functools.partial(self._encode, add_special_tokens=False)
        return ChatEncoder(self._templates, self._special, control, encode, make_renamed)

    def conflict_with(self, other: "Tokenizer") -> Conflict | None:
        """Finds the first id that means different tokens in two tokenizers.

        Returns:
            The conflict, or None if they agree. An id that is an added token in both does not
            count, since fine-tunes often rename those.
        """
        if self == other:
            return None
        mine, theirs = self._vocabulary, other._vocabulary
        added = self._added_is_text.keys() & other._added_is_text.keys()
        differing = [i for i, token in mine.items() if theirs.get(i, token) != token]
        first = min((i for i in differing if i not in added), default=None)
        return None if first is None else Conflict(first, mine[first], theirs[first])

    @functools.cached_property
    def opening_tokens(self) -> list[int]:
        """What the tokenizer puts before any text. A text that spells them gets them once."""
        ids, bare = self._encode("a", add_special_tokens=True), self._dummy_prefix
        return ids[: ids.index(bare[0])] if bare else []

    @functools.cached_property
    def _dummy_prefix(self) -> list[int]:
        """Tokens to decode first, since SentencePiece drops the space at the start of a text."""
        return self._encode("a", add_special_tokens=False)

    @functools.cached_property
    def _vocabulary(self) -> dict[int, str]:
        return {i: token for token, i in self._tokenizer.get_vocab().items()}

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"The prompt is not valid Unicode at offset {error.start}.") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


class TextStream:
    """Decodes tokens as they come, holding back a character until all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, skips_space: bool = False) -> None:
        """With `skips_space`, a space at the very start is left out."""
        self._tokenizer, self._skipped = tokenizer, " " * skips_space
        self._held: list[int] = []
        self._num_sent = 0  # how many characters of the held tokens were already returned
        self._restart()

    def _restart(self) -> None:
        self._step = _stream_decoder(self._tokenizer._tokenizer)
        for token in self._tokenizer._dummy_prefix:
            self._step(token)

    def push(self, token: int) -> str:
        """Takes the next token, and returns the text that it completes."""
        self._held.append(token)
        try:
            text = self._step(token)
        except Exception:  # `tokenizers` raises nothing narrower.
            # With byte fallback, an invalid byte changes text that was already returned.
            return self.flush()
        if text is None:  # a token may hold whole characters before an incomplete one
            held = self._tokenizer.decode_continuation(self._held)
            text = held.rstrip("\N{REPLACEMENT CHARACTER}")[self._num_sent :]
            self._num_sent += len(text)
            return self._without_skipped(text)
        return self._release(text)

    def flush(self) -> str:
        """Returns the text that was held back, once no more tokens will come."""
        self._restart()
        return self._release(self._tokenizer.decode_continuation(self._held))

    def _release(self, text: str) -> str:
        num_sent, self._num_sent, self._held = self._num_sent, 0, []
        return self._without_skipped(text[num_sent:])

    def _without_skipped(self, text: str) -> str:
        skipped, self._skipped = self._skipped, "" if text else self._skipped
        return text.removeprefix(skipped)


def _missing_tokens(defined: list[Any], added: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The config's added tokens that tokenizer.json lacks, in the form that it would list them."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    ids = sorted(set(map(int, added)) - {token["id"] for token in defined})
    return [flags | added[str(i)] | {"id": i} for i in ids]


def _build(definition: dict[str, Any]) -> Any:
    """Builds the tokenizer of `tokenizers` 1.0, or of the older API that transformers pins."""
    built: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return built.compile() if hasattr(built, "compile") else built


def _stream_decoder(tokenizer: Any) -> Callable[[int], str | None]:
    if hasattr(tokenizer, "decode_stream"):
        return tokenizer.decode_stream(skip_special_tokens=False).step
    decoders: Any = tokenizers.decoders
    return functools.partial(decoders.DecodeStream(skip_special_tokens=False).step, tokenizer)
