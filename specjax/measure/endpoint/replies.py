"""Turns a provider's reply into the fields of a record."""

import contextlib
import json
from collections.abc import Container
from typing import Any

_REMOVED_TEXT = "reasoning_content", "reasoning", "tool_calls"
"""Fields in which a provider puts text that the model wrote, having taken it out of the reply."""


class BadReplyError(Exception):
    """A reply that holds no completion. The message continues a sentence after the provider's name.

    `retry` is whether another attempt may succeed, and `wait` is the delay that was asked for.
    """

    def __init__(self, fault: str, retry: bool = True, wait: float | None = None) -> None:
        super().__init__(fault)
        self.retry, self.wait = retry, wait


def parse(content: bytes, request: Container[str] = ()) -> dict[str, Any]:
    """Reads the body of a successful reply from either the chat or the text API.

    Free text will be scored, so it must be all that the model wrote. `request` has the keys that
    were sent, which tell whether the text is free.
    """
    reply = _document(content)
    choices = reply.get("choices")
    if not (isinstance(choices, list) and choices and isinstance(choice := choices[0], dict)):
        what = "an error" if reply.get("error") else "a reply with no choices"
        raise BadReplyError(f"sent {what}: {error_text(content)}")
    message = choice["message"] if isinstance(choice.get("message"), dict) else {}
    text, reason = message.get("content", choice.get("text")), choice.get("finish_reason")
    if (calls := message.get("tool_calls")) and not isinstance(calls, list):
        raise BadReplyError(f"sent tool calls that are no list: {error_text(content)}")
    scored = "response_format" not in request and "tools" not in request
    if scored and (hidden := list(filter(message.get, _REMOVED_TEXT))):
        raise BadReplyError(f"took {hidden[0]} out of the text, so it cannot be scored", False)
    if reason in ("error", "content_filter", "abort"):
        raise BadReplyError(f"cut the completion short ({reason})", retry=reason == "error")
    text = "" if text is None and not scored else text
    if not isinstance(text, str) or (scored and not text):
        raise BadReplyError("sent an empty completion", retry=text != "")
    usage = reply["usage"] if isinstance(reply.get("usage"), dict) else {}
    counts = {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens")}
    counts = {name: n if type(n) is int and n > 0 else None for name, n in counts.items()}
    # JSON can hold half of a surrogate pair, which no UTF-8 file can.
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    ending = {"finish_reason": str(reason) if reason else None}
    return {"completion": whole} | ({"tool_calls": calls} if calls else {}) | ending | counts


def error_text(content: bytes) -> str:
    """The provider's own words for an error."""
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError):
        error = json.loads(content)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    return content.decode(errors="replace").strip() or "no reason"


def _document(content: bytes) -> dict[str, Any]:
    if not content.strip():
        raise BadReplyError("sent an empty reply")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(reply := json.loads(content.decode(errors="replace")), dict):
            return reply
    raise BadReplyError(f"sent a malformed or truncated reply: {error_text(content)}")
