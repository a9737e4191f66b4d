"""Which keywords of JSON Schema are enforced, and how `$ref` and `allOf` are merged into them."""

import functools
import json
import re
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from specjax.errors import OptionError
from specjax.grammar.checking import validator
from specjax.grammar.numerals import BOUNDS

Schema = dict[str, Any]

MAX_DEPTH = 24
"""Deeper than real schemas nest, and shallow enough to end a recursive `$ref` on the stack."""
MAX_PARTS = 20_000
"""Bounds the work on a short schema whose `$ref`s expand exponentially."""

BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*BOUNDS, "multipleOf"),
}
"""The enforced keywords that concern only one type of value."""
_ENFORCED = {"type", "enum", "anyOf", "oneOf", "discriminator"}.union(*BY_TYPE.values())
_ANNOTATIONS = """$schema $comment $defs definitions title description default examples deprecated
    readOnly writeOnly""".split()  # noqa: SIM905


class Flattener:
    """Expands `$ref`, `allOf` and `const` in the parts of one schema, and limits the total work."""

    def __init__(self, root: Schema) -> None:
        self._root, self._num_parts = root, 0
        # The registry holds only this schema and is given no way to retrieve another.
        self._resolver = Registry().resolver_with_root(Resource.opaque(root))

    def count_part(self) -> None:
        self._num_parts += 1
        if self._num_parts > MAX_PARTS:
            raise OptionError(f"It is too large: with each $ref put in, over {MAX_PARTS:,} parts.")

    def flatten(self, schema: Schema | bool, depth: int) -> Schema:
        """Returns an equivalent schema with only enforced keywords at its top level."""
        self.count_part()
        if depth > MAX_DEPTH:
            raise OptionError(f"It is nested more than {MAX_DEPTH} deep, or a $ref is recursive.")
        if isinstance(schema, bool):
            return {} if schema else {"enum": []}
        _check_draft(schema, str(self._root.get("$schema", "")))
        own, parts = {}, [*schema.get("allOf", ())]
        for name, value in schema.items():
            if name in _ENFORCED:
                own[name] = [value] if name == "type" and isinstance(value, str) else value
            elif name in ("$ref", "const"):
                parts.append(self._resolve(value) if name == "$ref" else {"enum": [value]})
            elif not _can_ignore(name, value, at_root=schema is self._root):
                raise OptionError(f"The keyword {name} cannot be enforced. Leave it out.")
        return functools.reduce(merge, (self.flatten(part, depth + 1) for part in parts), own)

    def _resolve(self, reference: str) -> Schema | bool:
        try:
            found = self._resolver.lookup(reference).contents
        except (Unresolvable, TypeError, ValueError):  # also a step into a number, or a bad index
            found = None
        if not isinstance(found, dict | bool):
            raise OptionError(f"The $ref {reference!r:.80} is not a path to a part of this schema.")
        if not re.fullmatch(r"#/(\$defs|definitions)/[^/%]*", reference):
            validator(found)  # Checking the root covers its definitions, but not every other place.
        return found


def _check_draft(schema: Schema, draft: str) -> None:
    """Refuses keywords that 2020-12 enforces but the schema's older draft would ignore."""
    faults = {
        "prefixItems": "prefixItems" in schema and ("draft-0" in draft or "2019" in draft),
        "const": "const" in schema and ("draft-03" in draft or "draft-04" in draft),
        "keywords beside a $ref": "$ref" in schema
        and "draft-0" in draft
        and schema.keys() & {*_ENFORCED, "const", "allOf"},
    }
    if fault := next((name for name, found in faults.items() if found), None):
        raise OptionError(f"Its $schema is a draft that ignores {fault}. Use 2020-12.")


def _can_ignore(name: str, value: Any, at_root: bool) -> bool:
    known = name in (*_ANNOTATIONS, "allOf") or name.startswith("x-") or (name == "$id" and at_root)
    return known or (name == "uniqueItems" and value is False)


def merge(one: Schema, other: Schema) -> Schema:
    """Returns the schema of the values that satisfy both of two flattened schemas."""
    merged = one | other
    for name in one.keys() & other.keys() - {"properties"}:
        merged[name] = _merge_keyword(name, one[name], other[name])
    if "properties" in merged:
        names = one.get("properties", {}) | other.get("properties", {})
        merged["properties"] = {n: {"allOf": [member(one, n), member(other, n)]} for n in names}
    lists = [{"items", "prefixItems"} & side.keys() for side in (one, other)]
    if "prefixItems" in merged and all(lists):
        raise OptionError("prefixItems cannot be combined with other items by allOf or $ref.")
    return merged


def member(schema: Schema, name: str) -> Schema | bool:
    """Returns the schema that an object's member of this name must satisfy."""
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _merge_keyword(name: str, one: Any, other: Any) -> Any:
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
