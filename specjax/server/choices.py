"""One completion as OpenAI's API words it, whole or as the deltas of a stream."""

import json
import secrets
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from specjax.generation.completion import Completion, Piece
from specjax.text.replies import Call, Reply, ReplyFormat
from specjax.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0
"""What OpenAI writes for minus infinity, which JSON cannot hold."""
_ID_BYTES = 12


class Choice(ABC):
    """A whole completion is worded as one piece that holds everything."""

    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]
    """The `object` of a whole reply, and that of a chunk."""

    def __init__(self, index: int, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._index, self._tokenizer, self._with_logprobs = index, tokenizer, with_logprobs

    def whole(self, completion: Completion) -> Json:
        return self._worded(completion, completion)

    def delta(self, piece: Piece) -> Json:
        return self._worded(piece, piece.completion)

    def _worded(self, new: Piece | Completion, end: Completion | None) -> Json:
        logprobs = self._logprobs(new) if self._with_logprobs else None
        reason = end and end.finish_reason
        return {"index": self._index, "logprobs": logprobs, "finish_reason": reason}

    @abstractmethod
    def _logprobs(self, new: Piece | Completion) -> Json: ...

    def _spelling(self, token: int) -> bytes:
        own = self._tokenizer.spellings.get(token)
        return self._tokenizer.added_tokens.get(token, "").encode() if own is None else own

    def _name(self, token: int) -> str:
        """Part of a character is escaped, so that no two tokens look alike."""
        return self._spelling(token).decode(errors="backslashreplace")


class TextChoice(Choice):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")
    _written = 0
    """The characters of the tokens so far."""

    def _worded(self, new: Piece | Completion, end: Completion | None) -> Json:
        return super()._worded(new, end) | {"text": new.text}

    def _logprobs(self, new: Piece | Completion) -> Json:
        offsets = []
        for token in new.tokens:
            offsets.append(self._written)
            self._written += sum(byte >> 6 != 0b10 for byte in self._spelling(token))
        tops = new.top_logprobs or [{} for _ in new.tokens]
        return {
            "tokens": list(map(self._name, new.tokens)),
            "token_logprobs": [max(x, _LEAST_LOGPROB) for x in new.logprobs],
            "top_logprobs": [
                {self._name(token): max(x, _LEAST_LOGPROB) for token, x in top.items()}
                for top in tops
            ],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(
        self, index: int, tokenizer: Tokenizer, with_logprobs: bool, form: ReplyFormat, many: bool
    ) -> None:
        """Unless it may make `many` calls, only its first is reported."""
        super().__init__(index, tokenizer, with_logprobs)
        self._form, self._most_calls = form, None if many else 1
        self._text = ""
        self._sent: Reply | None = None

    def _worded(self, new: Piece | Completion, end: Completion | None) -> Json:
        self._text += new.text
        reply, sent = self._form.read(self._text, ended=end is not None), self._sent or Reply()
        message: Json = {} if self._sent else {"role": "assistant"}
        message["content"] = reply.content[len(sent.content) :]
        if reasoning := reply.reasoning[len(sent.reasoning) :]:
            message["reasoning_content"] = reasoning
        self._sent, choice = reply, super()._worded(new, end)
        if calls := [_worded_call(call) for call in reply.calls[: self._most_calls]]:
            numbered = [{"index": index} | call for index, call in enumerate(calls)]
            message["tool_calls"] = calls if new is end else numbered
            message["content"] = message["content"] or None
            choice["finish_reason"] = (
                "length" if choice["finish_reason"] == "length" else "tool_calls"
            )
        return choice | {"message" if new is end else "delta": message}

    def _logprobs(self, new: Piece | Completion) -> Json:
        tops = new.top_logprobs or [{} for _ in new.tokens]
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*x) for x in top.items()]}
            for token, logprob, top in zip(new.tokens, new.logprobs, tops, strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        spelt = {"token": self._name(token), "bytes": list(self._spelling(token))}
        return spelt | {"logprob": max(logprob, _LEAST_LOGPROB)}


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(_ID_BYTES)}"


def _worded_call(call: Call) -> Json:
    """Mistral's template takes a call back only if its id is nine letters or digits."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": secrets.token_hex(_ID_BYTES)[:9], "type": "function", "function": function}
