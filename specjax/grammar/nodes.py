"""Reads the parts of a schema, in whichever draft, into one small vocabulary.

A node's keywords are those of 2020-12, with nodes in place of schemas, except that:

- `type` is a set, and `enum` holds only scalars.
- `$ref`, `const`, `if` and the dependencies have become `allOf`, `anyOf`, `enum` and `not`.
- `not` is a list, `absent` lists names that an object must lack, and `contains` holds its counts.
- `constant` marks an object or array of an `enum`, which `unevaluated...` must not see.
- `assumed` lists nodes that the author meant but a validator ignores. What is written satisfies
  them, and no value is taken to fail them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from specjax.errors import OptionError
from specjax.grammar import keywords
from specjax.grammar.formats import FORMATS
from specjax.grammar.keywords import ALL_TYPES, APPLIES_TO, DRAFTS, EXCLUSIVE_BOUNDS, TYPES
from specjax.grammar.limits import check_time

Keywords = dict[str, Any]

_ONE = "items", "additionalProperties", "propertyNames", "unevaluatedProperties", "unevaluatedItems"
_LISTS = "anyOf", "oneOf", "prefixItems"
_MAPS = "properties", "patternProperties"
_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_NUMBERS = *EXCLUSIVE_BOUNDS, *EXCLUSIVE_BOUNDS.values(), "multipleOf"
_UNSUPPORTED = "$dynamicRef", "$recursiveRef", *keywords.DRAFT_3_ONLY
_VACUOUS = {"uniqueItems": False, "minProperties": 0, "patternProperties": {}}
_MAX_SPELLINGS = 1000
"""How many distinct unknown keys are compared with the keywords, which is slow."""
_URIS = {draft: uri for uri, draft in DRAFTS.items()}


class Node:
    """A part of a schema. It is read when first used, so an unused part is never refused."""

    def __init__(self, read: Callable[[], Keywords]) -> None:
        self._read = read

    @functools.cached_property
    def keywords(self) -> Keywords:
        check_time()
        return self._read()

    @functools.cached_property
    def negated(self) -> "Node":
        return node(**{"not": [self]})

    def children(self) -> Iterator["Node"]:
        with contextlib.suppress(OptionError):  # It is raised again if this part is ever written.
            yield from _nodes_in(self.keywords)


def node(**given: Any) -> Node:
    return Node(lambda: given)


ANY_VALUE, NO_VALUE = node(), node(type=frozenset())


def _nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _nodes_in(part)


@functools.cache
def _specification(draft: int | None) -> Any:
    """How `referencing` finds the identifiers and anchors in a schema of this draft."""
    from referencing.jsonschema import specification_with

    return specification_with(_URIS[draft or 2020])


class Document:
    """One schema, whose `$ref`s are resolved within it. Nothing is ever fetched.

    Attributes:
        root: The node of the whole schema.
        notes: A warning for each key that was ignored, though its author may have meant it to bind.
    """

    def __init__(self, schema: Keywords) -> None:
        from referencing import Registry, Specification  # decoding with no schema runs without it

        self.notes: dict[str, None] = {}
        self._nodes: dict[int, Node] = {}
        self._targets: set[Node] = set()
        self._unknown_keys: set[str] = set()
        draft = keywords.draft_of(schema, None)
        named = all(isinstance(schema.get(key, ""), str) for key in ("id", "$id"))
        kind = _specification(draft) if named else Specification.OPAQUE
        self.root = self._node(
            schema, Registry().resolver_with_root(kind.create_resource(schema)), draft
        )

    def read_all(self) -> list[Node]:
        """Reads every part that is used, and so raises an error for any that is malformed."""
        queue, seen = [self.root], {self.root}
        for parent in queue:
            queue += (new := {*_nodes_in(parent.keywords)} - seen)
            seen |= new
        return queue

    def recursive(self) -> set[Node]:
        """The nodes that a `$ref` inside them leads back to."""
        from scipy.sparse import coo_array, csgraph  # slow to import

        queue, numbers, edges = [self.root], {self.root: 0}, [(0, 0)]
        for parent in queue:
            for child in parent.children():
                if numbers.setdefault(child, len(queue)) == len(queue):
                    queue.append(child)
                edges.append((numbers[parent], numbers[child]))
        check_time()
        graph = coo_array(([1] * len(edges), tuple(zip(*edges, strict=True))), (len(queue),) * 2)
        labels = csgraph.connected_components(graph, connection="strong")[1].tolist()
        cycles = {labels[a] for a, b in edges if a != b and labels[a] == labels[b]}
        return {target for target in self._targets if labels[numbers[target]] in cycles}

    def _node(self, schema: Keywords | bool, resolver: Any, draft: int | None) -> Node:
        if isinstance(schema, bool) or not schema:
            return NO_VALUE if schema is False else ANY_VALUE
        if id(schema) not in self._nodes:
            read = functools.partial(self._read, schema, resolver, keywords.draft_of(schema, draft))
            self._nodes[id(schema)] = Node(read)
        return self._nodes[id(schema)]

    def _read(self, schema: Keywords, resolver: Any, draft: int | None) -> Keywords:
        def child(part: Keywords | bool) -> Node:
            return self._node(part, _inside(part, resolver, draft), draft)

        given = self._in_effect(schema, draft)
        newer = {n: given[n] for n in EXCLUSIVE_BOUNDS if _is_newer_bound(given.get(n), draft)}
        given |= {name: bool(bound) for name, bound in newer.items()}
        given = keywords.with_prefix_items(keywords.with_numeric_bounds(given))
        found = {
            name: given[name] for name in (*_NUMBERS, "pattern", "uniqueItems") if name in given
        }
        found |= {name: int(given[name]) for name in _COUNTS if name in given}
        found |= {name: child(given[name]) for name in _ONE if name in given}
        found |= {name: [*map(child, given[name])] for name in _LISTS if name in given}
        for name in given.keys() & _MAPS:
            found[name] = {key: child(part) for key, part in given[name].items()}
        found |= _plain(given) | _combined(given, child)
        found["assumed"] += [node(**newer)] if newer else []
        if "$ref" in given:
            found["allOf"].append(self._target(given["$ref"], resolver, draft))
        return found

    def _in_effect(self, schema: Keywords, draft: int | None) -> Keywords:
        """The keywords that a validator would apply, once their forms are checked."""
        alone, given = "$ref" in schema and (draft or 2020) <= 7, {}
        types = TYPES.get(str(schema.get("type")), ALL_TYPES)
        for name, value in schema.items():
            if name not in APPLIES_TO:
                self._check_spelling(name)
            elif alone and name != "$ref":
                self._note(f"{name} is ignored beside a $ref, as its $schema's draft asks.")
            elif not keywords.in_draft(name, draft):
                if name not in keywords.DRAFT_3_ONLY:
                    self._note(f"{name} is ignored, since its $schema's draft lacks that keyword.")
            elif name in _UNSUPPORTED:
                raise OptionError(f"The keyword {name} cannot be enforced. Leave it out.")
            elif APPLIES_TO[name] & types and value != _VACUOUS.get(name, ...):
                keywords.check_form(name, value)
                given[name] = value
        return given | ({} if alone else {"discriminator": schema.get("discriminator")})

    def _check_spelling(self, name: str) -> None:
        if name not in self._unknown_keys and len(self._unknown_keys) < _MAX_SPELLINGS:
            self._unknown_keys.add(name)
            if meant := keywords.meant_by(name):
                self._note(f"{name!r} is not a keyword, so it is ignored. Is {meant} meant?")

    def _note(self, text: str) -> None:
        self.notes[f"In the schema, {text}"] = None

    def _target(self, reference: str, resolver: Any, draft: int | None) -> Node:
        try:
            found = resolver.lookup(reference)
        except Exception:  # The search also meets unchecked parts, and may fail on them in any way.
            found = None
        if found is None or not isinstance(found.contents, dict | bool):
            raise OptionError(
                f"The $ref {reference!r:.80} is not a path to a part of this schema, and nothing "
                "is fetched."
            )
        self._targets.add(target := self._node(found.contents, found.resolver, draft))
        return target


def _inside(schema: Keywords | bool, resolver: Any, draft: int | None) -> Any:
    """The resolver for a part, whose `$id` may give its `$ref`s another base."""
    try:
        return resolver.in_subresource(_specification(draft).create_resource(schema))
    except (AttributeError, TypeError, ValueError):  # The id is no URI, so it names no base.
        return resolver


def _is_newer_bound(value: Any, draft: int | None) -> bool:
    """Whether an exclusive bound is a number, in a draft whose validators take it as a boolean."""
    return (draft or 2020) <= 4 and type(value) in (int, float)


def _plain(given: Keywords) -> Keywords:
    """The keywords that hold no schema, but need more than copying."""
    found: Keywords = {}
    if "type" in given:
        names = [given["type"]] if isinstance(given["type"], str) else given["type"]
        found["type"] = frozenset().union(*(TYPES[name] for name in names))
    if isinstance(given.get("required"), list):
        found["required"] = given["required"]
    if isinstance(given.get("format"), str) and given["format"] in FORMATS:
        found["format"] = given["format"]
    return found


def _combined(given: Keywords, child: Callable[[Any], Node]) -> Keywords:
    """The keywords that apply further schemas to the same value, and `contains`."""
    parts = [*map(child, given.get("allOf", ()))]
    parts += [_among(given["enum"])] if "enum" in given else []
    parts += [_among([given["const"]])] if "const" in given else []
    if "if" in given and given.keys() & {"then", "else"}:
        test, then, otherwise = (child(given.get(name, True)) for name in ("if", "then", "else"))
        parts.append(node(anyOf=[node(allOf=[test, then]), node(allOf=[test.negated, otherwise])]))
    for name in "dependentRequired", "dependentSchemas":
        parts += _dependencies(given.get(name, {}), child)
    older = _dependencies(given.get("dependencies", {}), child)
    found: Keywords = {"allOf": parts, "assumed": [*older, *_meant(given)]}
    if "not" in given:
        found["not"] = [child(given["not"])]
    if "contains" in given:
        least, most = int(given.get("minContains", 1)), given.get("maxContains")
        found["contains"] = child(given["contains"]), least, most
    return found


def _dependencies(by_name: Keywords, child: Callable[[Any], Node]) -> list[Node]:
    """An object either lacks the name, or has it and what it needs."""
    needs = {
        n: node(required=x) if isinstance(x, list) else child(x)
        for n, x in by_name.items()
        if x not in ([], {}, True)
    }
    return [node(anyOf=[node(absent=[n]), node(required=[n], allOf=[x])]) for n, x in needs.items()]


def _meant(given: Keywords) -> list[Node]:
    """Requires the properties marked `required: true`, as in draft 3, and a union's discriminator.

    Pydantic needs the discriminator even where it has a default.
    """
    names = keywords.marked_required(given.get("properties", {}))
    tag = given.get("discriminator") if given.keys() & {"anyOf", "oneOf"} else None
    if isinstance(tag, dict) and isinstance(tag.get("propertyName"), str):
        names.append(tag["propertyName"])
    return [node(required=names)] if names else []


def _among(values: list[Any]) -> Node:
    scalars = [value for value in values if not isinstance(value, dict | list)]
    if any(isinstance(value, float) and not math.isfinite(value) for value in scalars):
        raise OptionError("Its enum or const has NaN or an infinity, which is not JSON.")
    others = [_container(value) for value in values if isinstance(value, dict | list)]
    return node(anyOf=[node(enum=scalars), *others]) if others else node(enum=scalars)


def _container(value: Keywords | list[Any]) -> Node:
    size = len(value)
    if isinstance(value, list):
        own: Keywords = {"type": TYPES["array"], "minItems": size, "maxItems": size}
        return node(**own, prefixItems=[_among([item]) for item in value], constant=True)
    own = {"type": TYPES["object"], "required": [*value], "maxProperties": size}
    return node(**own, properties={name: _among([x]) for name, x in value.items()}, constant=True)
