"""Translates a JSON Schema into a regex pattern.

Every text that the pattern matches is valid, but not every valid text is matched:
docs/structured.md says which are left out. outlines-core has a translation too, but that drops
bounds and misreads `allOf` and `oneOf`.
"""

import functools
import itertools
import json
from typing import Any

from specjax.errors import OptionError
from specjax.grammar import checking
from specjax.grammar.keywords import BY_TYPE, Flattener, Schema, member, merge
from specjax.grammar.numerals import number_pattern
from specjax.grammar.patterns import CHARACTER, either, literal, repeated, string_pattern

_MAX_PATTERN_LENGTH = 1_000_000
"""An array repeats its item's pattern, so each level of nesting doubles the length."""
_ANY_VALUE_DEPTH = 2
"""How deep a value may nest where the schema allows anything. A regex cannot nest without end."""
_MAX_COUNT = 2500
"""The greatest bound on a string's or an array's length. Each counted item costs more states."""
_COMMA, _COLON = ", ?", ": ?"
_CONSTANTS = {"boolean": "true|false", "null": "null"}
_SCALARS = ["string", "number", "boolean", "null"]
_ALL_TYPES = [*_SCALARS, "object", "array"]

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|([1-9]\d(0[48]|[2468][048]|[13579][26])|2000)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"([a-z0-9]([a-z0-9-]{0,28}[a-z0-9])?\.){1,4}[a-z]{2,12}"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "uuid4": r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
    "hostname": _HOST,
    "email": rf"[\w+-]{{1,31}}(\.[\w+-]{{1,31}})?@{_HOST}",
    "uri": rf"https?://{_HOST}(:\d{{2,4}})?(/[\w.~/?=&+-]{{0,200}})?",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
}


def schema_pattern(schema: object) -> str:
    """Returns a pattern of JSON texts that satisfy a schema, which may be a Pydantic model."""
    return _translate(checking.as_text(schema))


@functools.lru_cache(maxsize=256)
def _translate(text: str) -> str:
    root = json.loads(text)
    if (pattern := _Translator(root).value(root, (), _ANY_VALUE_DEPTH)) is None:
        raise OptionError("No value that can be written satisfies the schema.")
    return pattern


class _LocatedError(OptionError):
    """An error whose message already names its place in the schema."""


class _Translator:
    """Builds the pattern of each part of a schema, or None if no value satisfies the part.

    In each method, `path` is the part's place in the schema, for error messages, and `levels` is
    how many more levels of objects and arrays an unconstrained value may have.
    """

    def __init__(self, root: Schema) -> None:
        self._flattener = Flattener(root)
        self._validator = checking.validator({n: x for n, x in root.items() if n != "$schema"})

    def value(self, schema: Schema | bool, path: tuple[str, ...], levels: int) -> str | None:
        try:
            pattern = self._value(self._flattener.flatten(schema, len(path)), path, levels)
            _check_size(pattern)
        except _LocatedError:
            raise
        except OptionError as error:
            raise _LocatedError(f"In the schema, at /{'/'.join(path):.120}: {error}") from None
        return pattern

    def _value(self, schema: Schema, path: tuple[str, ...], levels: int) -> str | None:
        if name := next((name for name in ("anyOf", "oneOf") if name in schema), None):
            return self._union(name, schema, path, levels)
        if "enum" in schema:
            values = self._satisfying(schema["enum"], schema)
            return either(*(literal(json.dumps(value, ensure_ascii=False)) for value in values))
        return either(*(self._typed(kind, schema, path, levels) for kind in _types(schema, levels)))

    def _union(self, name: str, schema: Schema, path: tuple[str, ...], levels: int) -> str | None:
        """Translates `anyOf`, or a `oneOf` whose branches cannot overlap.

        A `discriminator` is made required, since Pydantic needs it even if it has a default.
        """
        rest = {key: x for key, x in schema.items() if key not in (name, "discriminator")}
        if isinstance(tag := schema.get("discriminator"), dict) and "propertyName" in tag:
            rest = merge(rest, {"required": [str(tag["propertyName"])]})
        branches = [merge(rest, self._flattener.flatten(x, len(path) + 1)) for x in schema[name]]
        patterns = [self.value(x, (*path, f"{name}[{i}]"), levels) for i, x in enumerate(branches)]
        values = [value for branch in branches for value in branch.get("enum", [None])]
        # Distinct strings cannot overlap, which spares comparing each pair of a long list.
        safe = name == "anyOf" or len(values) == len({x for x in values if isinstance(x, str)})
        if not (safe or all(self._disjoint(*pair) for pair in itertools.permutations(branches, 2))):
            raise OptionError(
                "oneOf can be enforced only if its branches differ by type, by constant or by "
                "a required property. Use anyOf."
            )
        return either(*patterns)

    def _satisfying(self, values: list[Any], schema: Schema) -> list[Any]:
        """Returns the values that satisfy all of a schema's keywords other than `enum`."""
        rest = {name: x for name, x in schema.items() if name != "enum"}
        if rest.get("type") == []:
            return []
        try:
            return list(filter(self._validator.evolve(schema=rest).is_valid, values))
        except Exception as error:  # A bad $ref raises nothing narrower.
            raise OptionError(f"Its enum cannot be checked: {error!s:.200}.") from None

    def _disjoint(self, one: Schema, other: Schema, depth: int = 0) -> bool:
        """Whether every value that the pattern of `one` matches is certain to fail `other`."""
        self._flattener.count_part()
        if "enum" in one:
            values = self._satisfying(self._satisfying(one["enum"], one), other)
            return not any(x in other.get("enum", [x]) for x in values)
        unions = {"anyOf", "oneOf"} & one.keys()
        ours = one.get("type", _ALL_TYPES) if unions else _types(one, 1)
        theirs = other.get("type", _ALL_TYPES)
        if "enum" in other:
            theirs = [t for t in _ALL_TYPES for x in other["enum"] if self._validator.is_type(x, t)]
        ours, theirs = ({x.replace("integer", "number") for x in types} for types in (ours, theirs))
        if (shared := ours & theirs) != {"object"} or unions:
            return not shared
        needed, written = one.get("required", []), one.get("properties")
        if written and set(other.get("required", ())) - {*needed, *written}:
            return True
        flatten = functools.partial(self._flattener.flatten, depth=depth + 1)
        members = ([flatten(member(x, name)) for x in (one, other)] for name in needed)
        return any(self._disjoint(mine, yours, depth + 1) for mine, yours in members)

    def _typed(self, kind: str, schema: Schema, path: tuple[str, ...], levels: int) -> str | None:
        if kind in ("object", "array"):
            levels -= not schema.keys() & {"properties", "items", "prefixItems"}
            return (self._object if kind == "object" else self._array)(schema, path, levels)
        if kind in ("number", "integer"):
            return number_pattern(schema, whole=kind == "integer")
        return _string(schema) if kind == "string" else _CONSTANTS[kind]

    def _object(self, schema: Schema, path: tuple[str, ...], levels: int) -> str | None:
        required = schema.get("required", [])
        if not (names := dict.fromkeys([*schema.get("properties", ()), *required])):
            value = self.value(schema.get("additionalProperties", True), (*path, "*"), levels)
            entries = _comma_separated(value and f"{_string({})}{_COLON}{value}", 0, None)
            return rf"\{{{entries}\}}"
        some, all_optional = None, True  # `some` matches one or more of the properties so far
        for name in names:
            if (value := self.value(member(schema, name), (*path, name), levels)) is None:
                if name in required:
                    return None
                continue
            entry = literal(json.dumps(name, ensure_ascii=False)) + _COLON + value
            if name in required:
                before = some + _COMMA if some else ""
                before = f"(?:{before})?" if all_optional else before
                some, all_optional = before + entry, False
            else:
                after = some and f"{some}(?:{_COMMA}{entry})?"
                some = either(after, entry) if all_optional else after
            _check_size(some)
        return rf"\{{{repeated(some, int(not all_optional), 1)}\}}"

    def _array(self, schema: Schema, path: tuple[str, ...], levels: int) -> str | None:
        least, most = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        leading = schema.get("prefixItems", [])[:most]
        items = schema.get("items", not leading or least > len(leading))
        rest = self.value(items, (*path, "*"), levels)
        if not leading:
            inside = _comma_separated(rest, least, most)
        else:
            parts = [self.value(x, (*path, str(i)), levels) for i, x in enumerate(leading)]
            counts = max(0, least - len(parts)), None if most is None else most - len(parts)
            tail = repeated(rest and _COMMA + rest, *counts)
            inside = None if None in [*parts, tail] else f"{_COMMA.join(map(str, parts))}{tail}"
        return None if inside is None else rf"\[{inside}\]"


def _check_size(pattern: str | None) -> None:
    if len(pattern or "") > _MAX_PATTERN_LENGTH:
        raise OptionError("It is too large. Nest fewer arrays, or use fewer properties.")


def _types(schema: Schema, levels: int) -> list[str]:
    """The types that a schema states, or else those that its keywords imply, or else all."""
    implied = [kind for kind, names in BY_TYPE.items() if schema.keys() & names]
    return schema.get("type", implied or (_ALL_TYPES if levels > 0 else _SCALARS))


def _string(schema: Schema) -> str | None:
    lengths = _count(schema, "minLength") or 0, _count(schema, "maxLength")
    regex = schema.get("pattern")
    if "format" in schema:
        if schema["format"] not in _FORMATS or regex is not None:
            raise OptionError(
                f"The format {schema['format']!r:.40} cannot be enforced here. Without a pattern "
                f"beside them, these can: {', '.join(_FORMATS)}."
            )
        regex = f"^({_FORMATS[schema['format']]})$"
    inside = repeated(CHARACTER, *lengths) if regex is None else string_pattern(regex, *lengths)
    return None if inside is None else f'"{inside}"'


def _count(schema: Schema, name: str) -> int | None:
    if schema.get(name, 0) > _MAX_COUNT:
        raise OptionError(
            f"{name} can be enforced only up to {_MAX_COUNT:,}. Leave it out, or lower it."
        )
    return int(schema[name]) if name in schema else None


def _comma_separated(item: str | None, least: int, most: int | None) -> str | None:
    if item is None or most == 0:
        return None if least else ""
    rest = repeated(_COMMA + item, max(0, least - 1), most and most - 1)
    return rest and repeated(item + rest, min(least, 1), 1)
