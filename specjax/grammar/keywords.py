"""A schema's keywords: which are known, and how `$ref` and `allOf` fold into one set of them."""

import functools
import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from specjax.errors import OptionError
from specjax.grammar.checking import validator
from specjax.grammar.numerals import BOUNDS

Schema = dict[str, Any]

MAX_DEPTH = 24
NOTHING: Schema = {"enum": []}

BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*BOUNDS, "multipleOf"),
}
_ENFORCED = {"type", "enum", "anyOf", "oneOf", "discriminator"}.union(*BY_TYPE.values())
_NOTES = """$schema $comment $defs definitions title description default examples deprecated
    readOnly writeOnly""".split()  # noqa: SIM905


def flatten(schema: Any, root: Schema, depth: int, spend: Callable[[], None]) -> Schema:
    """Only keywords that are enforced. `spend` is called for each part that is read."""
    spend()
    if depth > MAX_DEPTH:
        raise OptionError(f"It is nested more than {MAX_DEPTH} deep, or a $ref is recursive.")
    if isinstance(schema, bool):
        return {} if schema else NOTHING
    _check_draft(schema, str(root.get("$schema", "")))
    own, parts = {}, [*schema.get("allOf", ())]
    for name, value in schema.items():
        if name in _ENFORCED:
            own[name] = [value] if name == "type" and isinstance(value, str) else value
        elif name in ("$ref", "const"):
            parts.append(_follow(value, root) if name == "$ref" else {"enum": [value]})
        elif not _is_idle(name, value, schema is root):
            raise OptionError(f"The keyword {name} cannot be enforced. Leave it out.")
    return functools.reduce(merge, (flatten(x, root, depth + 1, spend) for x in parts), own)


def _check_draft(schema: Schema, draft: str) -> None:
    """Refuses what an older draft reads otherwise than 2020-12 does."""
    faults = {
        "prefixItems": "prefixItems" in schema and ("draft-0" in draft or "2019" in draft),
        "const": "const" in schema and ("draft-03" in draft or "draft-04" in draft),
        "keywords beside a $ref": "$ref" in schema
        and "draft-0" in draft
        and schema.keys() & {*_ENFORCED, "const", "allOf"},
    }
    if fault := next((name for name, found in faults.items() if found), None):
        raise OptionError(f"Its $schema is a draft that ignores {fault}. Use 2020-12.")


def _is_idle(name: str, value: Any, at_root: bool) -> bool:
    idle = name in (*_NOTES, "allOf") or name.startswith("x-") or (name == "$id" and at_root)
    return idle or (name == "uniqueItems" and value is False)


def _follow(reference: str, root: Schema) -> Any:
    start, *steps = unquote(reference).split("/")
    found: Any = root if start == "#" else None
    for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
        if isinstance(found, list):
            found = {str(place): item for place, item in enumerate(found)}
        found = found.get(step) if isinstance(found, dict) else None
    if not isinstance(found, dict | bool):
        raise OptionError(f"The $ref {reference!r:.80} is not a path to a part of this schema.")
    if len(steps) != 2 or steps[0] not in ("$defs", "definitions"):
        validator(found)  # it may lie where no check has looked
    return found


def merge(one: Schema, other: Schema) -> Schema:
    """What both ask."""
    merged = one | other
    for name in one.keys() & other.keys() - {"properties"}:
        merged[name] = _both(name, one[name], other[name])
    if "properties" in merged:
        names = one.get("properties", {}) | other.get("properties", {})
        merged["properties"] = {n: {"allOf": [member(one, n), member(other, n)]} for n in names}
    lists = [{"items", "prefixItems"} & side.keys() for side in (one, other)]
    if "prefixItems" in merged and all(lists):
        raise OptionError("prefixItems cannot be combined with other items by allOf or $ref.")
    return merged


def member(schema: Schema, name: str) -> Any:
    """The schema of one of an object's properties."""
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _both(name: str, one: Any, other: Any) -> Any:
    if name == "type":
        wide = [{*x, "integer"} if "number" in x else {*x} for x in (one, other)]
        return sorted(wide[0] & wide[1])
    if name == "enum":
        texts = set(map(json.dumps, other))
        return [x for x in one if json.dumps(x) in texts]
    if name == "required":
        return list(dict.fromkeys(one + other))
    if name in ("items", "additionalProperties"):
        return {"allOf": [one, other]}
    if name.startswith(("min", "exclusiveMin")):
        return max(one, other)
    if name.startswith(("max", "exclusiveMax")):
        return min(one, other)
    if json.dumps(one) != json.dumps(other):
        raise OptionError(f"Two values of {name} cannot be combined by allOf, anyOf or $ref.")
    return one
