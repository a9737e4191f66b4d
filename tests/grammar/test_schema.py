"""Random walks through each automaton, judged by `jsonschema` and by Python's `re`."""

import functools
import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from specjax import OptionError
from specjax.grammar import automaton, regex_pattern, schema_pattern

BYTES = [bytes([byte]) for byte in range(256)]
SHIPPED = (Path(__file__).parents[2] / "scripts/schemas.jsonl").read_text().splitlines()
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SCHEMAS = [
    *(json.loads(line)["json_schema"] for line in SHIPPED),
    {},
    {"type": "object", "additionalProperties": WHOLE},
    {"properties": {"a": WHOLE, "b": False, 'c"\n': TEXT}, "required": ["d"]},
    {"type": "array", "prefixItems": [WHOLE, TEXT], "items": {"const": None}, "minItems": 3},
    {"type": "string", "pattern": r'a"|^\\[^\w]\s$'},
    {"type": "string", "pattern": "^[^b]+$", "minLength": 2, "maxLength": 4},
    {"type": "string", "enum": ["a", "bcd", 1, None], "minLength": 2},
    {"allOf": [WHOLE | {"minimum": 3}, {"type": "number", "minimum": 1, "maximum": 9.5}]},
    {
        "allOf": [
            {"properties": {"a": WHOLE}, "additionalProperties": False},
            {"properties": {"b": {}}},
        ]
    },
    {"maxLength": 2, "anyOf": [TEXT | {"minLength": 3}, TEXT, {"type": "null"}]},
    {"oneOf": [WHOLE, TEXT, {"enum": [True, None]}]},
    {"format": "uri", "minLength": 1, "maxLength": 2083},
    {"required": [f"p{i}" for i in range(100)], "additionalProperties": {"const": 1}},
    {
        "oneOf": [{"properties": {"kind": {"const": x}}} for x in "ab"],
        "discriminator": {"propertyName": "kind"},
    },
    *({"type": "string", "format": name} for name in ("date-time", "uuid", "ipv4")),
]


@functools.cache
def table(pattern):
    found = automaton.over_words(pattern, BYTES)
    return found.table[:, found.columns]


def accepts(pattern, text):
    return functools.reduce(lambda at, byte: table(pattern)[at, byte], text.encode() + b"\0", 1) > 0


def walks(pattern, count=60):
    """Each step takes a next state first, and then a byte, so that long loops are left soon."""
    random, moves = np.random.default_rng(0), table(pattern)

    @functools.cache
    def bytes_by_next_state(state):
        return [np.flatnonzero(moves[state] == after) for after in sorted({*moves[state]} - {0})]

    def choice(items):
        return items[random.integers(len(items))]

    for _ in range(count):
        state, text = 1, b""
        while not text.endswith(b"\0"):
            byte = choice(choice(bytes_by_next_state(state)))
            state, text = moves[state, byte], text + BYTES[byte]
        yield text[:-1].decode()


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_all_that_a_schemas_automaton_writes_is_valid(schema):
    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for text in walks(schema_pattern(schema)):
        checker.validate(json.loads(text))


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": -17, "maximum": 203},
        {"exclusiveMinimum": 0.05, "exclusiveMaximum": 1},
        {"maximum": -9.99},
        {"minimum": 99.5},
    ],
)
def test_bounds_admit_just_the_numbers_within_them(bounds):
    texts = [*map(str, range(-120, 1100)), *(f"{n / 100:.2f}" for n in range(-2000, 21000))]
    schema = {"type": "number"} | bounds
    checker, pattern = jsonschema.Draft202012Validator(schema), schema_pattern(schema)
    assert [t for t in texts if accepts(pattern, t) != checker.is_valid(json.loads(t))] == []


def test_each_choice_of_optional_properties_can_be_written():
    for required in [], ["b"], ["a", "c"]:
        pattern = schema_pattern({"properties": dict.fromkeys("abc", WHOLE), "required": required})
        for names in "", "a", "b", "c", "ab", "ac", "bc", "abc":
            text = json.dumps(dict.fromkeys(names, 1))
            assert accepts(pattern, text) == (set(required) <= set(names))


def test_a_length_counts_characters_and_may_be_long():
    pattern = schema_pattern(TEXT | {"maxLength": 500})
    assert accepts(pattern, json.dumps('é🙂\n"' * 125, ensure_ascii=False))
    assert not accepts(pattern, json.dumps("a" * 501))


@pytest.mark.parametrize("regex", [r"a|ab|abc", r"^(\d{1,2}\.)+?\W$", r"(?s)[^a-y\s].é"])
def test_a_regex_is_matched_whole(regex):
    texts = set(walks(regex_pattern(regex)))
    assert len(texts) >= 3
    assert all(re.fullmatch(regex, text) for text in texts)


@pytest.mark.parametrize(
    "reference", ["#/$defs/a~1b%20c", "#/definitions/b/anyOf/1", "#/definitions/alias"]
)
def test_a_reference_stands_for_what_it_points_to(reference):
    definitions = {"b": {"anyOf": [TEXT, WHOLE]}, "alias": {"$ref": "#/$defs/a~1b%20c"}}
    parts = {"$id": "urn:example:root", "$defs": {"a/b c": WHOLE}, "definitions": definitions}
    assert schema_pattern(parts | {"$ref": reference}) == schema_pattern(WHOLE)


def test_a_reference_to_another_file_is_not_read(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(WHOLE))
    reference = {"$ref": (tmp_path / "other.json").as_uri()}
    with pytest.raises(OptionError, match="not a path"):
        schema_pattern(reference)
    with pytest.raises(OptionError, match="cannot be checked"):
        schema_pattern({"enum": [[1]], "items": reference})


BAD_REFERENCES = [
    "other.json#/a",
    "#anchor",
    "#/$defs/b",
    "#/$defs/a/enum/0",
    "#/$defs/a/enum/x",
    "#/$defs/a/minimum/x",
]


def exploding():
    """A short schema whose references expand to 10^5 parts."""
    parts = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 10} for i in range(5)}
    return {"$defs": parts | {"5": WHOLE}, "$ref": "#/$defs/0"}


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), WHOLE)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"a": {"items": WHOLE, "uniqueItems": True}}}, "at /a: .*uniqueItems"),
        ({"not": WHOLE}, "keyword not"),
        ({"type": "object", "patternProperties": {}}, "patternProperties"),
        ({"type": "string", "maxlength": 3}, "maxlength"),
        ({"multipleOf": 0.1, "minimum": 0, "maximum": 1}, "multipleOf"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "oneOf"),
        ({"pattern": "(?=a)"}, "lookahead"),
        ({"pattern": "(?i)a"}, "IGNORECASE"),
        ({"pattern": "a", "maxLength": 3}, "maxLength"),
        ({"pattern": "^a+(b$|c$)", "maxLength": 9}, "maxLength"),
        ({"maxLength": 65535}, "only up to"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [{}]}, "ignores"),
        ({"pattern": "(?a)(?u)x"}, "not valid"),
        ({"pattern": "(?:a|" * 101 + ")" * 101}, "over 100 deep"),
        ({"pattern": "(?:a|" * 900 + ")" * 900}, "deep|not valid"),
        ({"allOf": [{"discriminator": {"propertyName": x}} for x in "ab"]}, "discriminator"),
        ({"format": "duration"}, "duration"),
        ({"properties": {"next": {"$ref": "#"}}}, "recursive"),
        ({"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}, "recursive"),
        *(
            ({"$defs": {"a": {"enum": [1], "minimum": 0}}, "$ref": reference}, "not a path")
            for reference in BAD_REFERENCES
        ),
        ({"x-part": {"type": "text"}, "$ref": "#/x-part"}, "not valid at"),
        (exploding(), "20,000 parts"),
        ({"minimum": 2, "maximum": 1}, "No value"),
        ({"type": "text"}, "not valid at"),
        ({"const": float("nan")}, "not JSON"),
        ('{"type": "string"}', "must be a dict"),
        (nested(20), "too large"),
        (nested(500), "too deep"),
        ({"enum": list(range(50_000))}, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_not_be_enforced_is_refused_by_name(schema, named):
    with pytest.raises(OptionError, match=named):
        schema_pattern(schema)


def test_a_grammar_that_explodes_meets_a_deadline(monkeypatch):
    monkeypatch.setattr(automaton, "SECONDS", 0.5)
    with pytest.raises(OptionError, match="seconds to compile"):
        table(regex_pattern("[ab]*a[ab]{30}"))


def test_tokens_move_as_in_outlines_cores_own_index():
    from outlines_core import Index, Vocabulary

    random = np.random.default_rng(0)
    made = (bytes(random.choice(list('{}":, ab1é'.encode()), n).tolist()) for n in [2, 3, 4] * 300)
    words = list(dict.fromkeys([*BYTES, *made]))
    pattern = schema_pattern({"properties": {"a": TEXT | {"maxLength": 3}, "b": WHOLE}})
    ours = automaton.over_words(pattern, words)
    theirs = Index(pattern, Vocabulary(0, {word: [i] for i, word in enumerate(words) if i}))
    for _ in range(100):
        here, there, token = 1, theirs.get_initial_state(), None
        while token != 0:
            allowed = np.flatnonzero(ours.table[here, ours.columns])
            assert allowed.tolist() == sorted(theirs.get_allowed_tokens(there))
            token = int(random.choice(allowed))
            here, there = ours.table[here, ours.columns[token]], theirs.get_next_state(there, token)


def test_no_token_leads_where_the_vocabulary_cannot_go_on():
    found = automaton.over_words(regex_pattern("ab|cd"), [b"\0", b"a", b"c", b"d"])
    assert found.table[1, -1] == 2
    with pytest.raises(OptionError, match="cannot spell"):
        automaton.over_words(regex_pattern("ab"), [b"\0", b"a"])
