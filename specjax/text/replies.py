"""Splits what a model writes into its reasoning, its answer and its calls of tools."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from specjax.text.reasoning import Markers

_CALL_OPENINGS = "<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"
"""Qwen's and SmolLM's, Mistral's, and Llama's. Llama also answers with a call's bare JSON."""
_BEFORE_CALL = re.compile(
    rf"\s*(?:{'|'.join(map(re.escape, _CALL_OPENINGS))}|;)?\s*"
    r"(?:(?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*)?"
)
"""Newer Mistral models write the name outside the JSON. Llama puts a semicolon between calls."""
_AFTER_CALL = re.compile(r"\s*(?:</tool_call>)?\s*")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()


class ReplyFormat(NamedTuple):
    """What to look for in one reply. By default nothing, and all of the text is the content."""

    markers: Markers | None = None
    is_reasoning: bool = False
    """Whether the prompt ends inside the reasoning."""
    tools: Collection[str] = ()
    """The names that may be called."""

    def read(self, text: str, ended: bool = True) -> Reply:
        """Until the text has `ended`, this gives only what no later text can take back.

        So a stream may send what each field has gained. Calls come at the end, and any that is
        malformed or names no tool stays in the content, as the model wrote it.
        """
        reasoning, answer = self._split(text, ended)
        if not self.tools:
            return Reply(reasoning, answer)
        starts = [at for opening in _CALL_OPENINGS if (at := answer.find(opening)) >= 0]
        start = 0 if answer.lstrip().startswith("{") else min(starts, default=len(answer))
        if not ended:
            return Reply(reasoning, _before_any_start(answer[:start], _CALL_OPENINGS).rstrip())
        calls, rest = self._calls(answer[start:])
        content = (answer[:start] + rest).rstrip() if calls else answer
        return Reply(reasoning, content, calls)

    def _split(self, text: str, ended: bool) -> tuple[str, str]:
        if (markers := self.markers) is None:
            return "", text
        if not self.is_reasoning:
            opening = markers.opening + markers.heading.rstrip()
            if opening.startswith(text.lstrip()) and not ended:
                return "", ""
            if not markers.opens(text):
                return "", text
            text = (
                text.lstrip().removeprefix(markers.opening).removeprefix(markers.heading.rstrip())
            )
        reasoning, closed, answer = text.partition(markers.closing)
        if not closed and not ended:
            reasoning = _before_any_start(reasoning, [markers.closing])
        return reasoning.strip(), answer.lstrip("\n")

    def _calls(self, text: str) -> tuple[tuple[Call, ...], str]:
        """The calls that a text starts with, and the text after them."""
        calls: list[Call] = []
        while (before := _BEFORE_CALL.match(text)) is not None:
            try:
                value, end = json.JSONDecoder().raw_decode(text, before.end())
            except (ValueError, RecursionError):
                break
            value = {"name": before["name"], "arguments": value} if before["name"] else value
            found = [self._call(each) for each in (value if isinstance(value, list) else [value])]
            if not found or not all(found):
                break
            calls += filter(None, found)
            text = _AFTER_CALL.sub("", text[end:], count=1)
        return tuple(calls), text

    def _call(self, value: Any) -> Call | None:
        match value:
            case {"name": str(name)} if name in self.tools:
                arguments = value.get("arguments", value.get("parameters", {}))
                return Call(name, arguments) if isinstance(arguments, dict) else None
        return None


def _before_any_start(text: str, markers: Collection[str]) -> str:
    """The text without an ending that may grow into one of the markers."""
    starts = (marker[:size] for marker in markers for size in range(1, len(marker)))
    return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))
