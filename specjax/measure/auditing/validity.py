"""Whether responses and tool calls are valid against the schemas that they were asked for."""

import collections
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from specjax.errors import OptionError, PromptError, located
from specjax.grammar.checking import validator
from specjax.measure.auditing.records import Entries, function_of, schema_of, tool_schemas

_FAULTS_SHOWN = 3
"""A few faults show what goes wrong, and keep the report short."""


@dataclass(frozen=True)
class Validity:
    """How many of the responses, or of the tool calls, are valid against their schemas.

    Attributes:
        total: The number that were checked.
        valid: The number that are valid.
        share: `valid` over `total`.
        cut_off: How many of the others ran into the limit on new tokens.
        faults: Descriptions of the first few faults.
    """

    total: int
    valid: int
    share: float
    cut_off: int
    faults: list[str]


def validity(records: Entries) -> dict[str, Validity]:
    """The validity of the "responses" and of the "tool_calls", where the records have any."""
    found = collections.defaultdict(list)
    for place, record in records:
        with located(place):
            for kind, fault in _faults(record):
                cut = record.get("finish_reason") == "length"
                found[kind].append((fault and f"{place}: {fault}", cut))
    return {kind: _summary(outcomes) for kind, outcomes in found.items()}


def _summary(outcomes: list[tuple[str | None, bool]]) -> Validity:
    """Each outcome is a fault or None, and whether the completion ran into its budget."""
    faults = [fault for fault, _ in outcomes if fault]
    total, cut_off = len(outcomes), sum(cut for fault, cut in outcomes if fault)
    valid = total - len(faults)
    return Validity(total, valid, valid / total, cut_off, faults[:_FAULTS_SHOWN])


def _faults(record: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    """The kind and the fault, or None, of each tool call, or else of the response."""
    calls, schema = record.get("tool_calls") or [], schema_of(record)
    if not isinstance(calls, list):
        raise PromptError(f"'tool_calls' must be a list, not {calls!r:.60}.")
    for call in calls:
        yield "tool_calls", _call_fault(function_of(call), tool_schemas(record))
    if schema is not None and not calls:
        if not isinstance(text := record.get("completion"), str):
            raise PromptError("a record with a schema needs its 'completion', as text.")
        yield "responses", _fault(text, schema)


def _call_fault(call: Mapping[str, Any], schemas: Mapping[str, Any]) -> str | None:
    name, arguments = call.get("name"), call.get("arguments")
    if not isinstance(name, str) or name not in schemas:
        return f"there is no tool {name!r:.60}"
    return _fault(arguments if isinstance(arguments, str) else json.dumps(arguments), schemas[name])


def _fault(text: str, schema: Any) -> str | None:
    checker = validator(schema)
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON ({error!s:.80})"
    try:
        broken = next(checker.iter_errors(value), None)
    except Exception as error:  # A bad $ref raises nothing narrower.
        raise OptionError(f"The schema cannot be applied: {error!s:.200}.") from None
    return None if broken is None else f"at {broken.json_path!r:.80}, {broken.message:.120}"


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON number")
