"""Translates Python's regexes into patterns for outlines-core, whose dialect is Rust's.

Every character class is written out as ranges of code points. Where regex dialects disagree, as on
`\\w`, a pattern keeps only the characters that all of them match.
"""

import re
import sys
import warnings
from dataclasses import dataclass, replace
from re import _parser as parser  # type: ignore[attr-defined]
from typing import Any

from specjax.errors import OptionError

Ranges = list[tuple[int, int]]
"""A set of characters, as the first and the last code point of each run."""

_MAX_DEPTH = 100
"""Keeps the translation within Python's recursion limit."""
_UNWRITABLE = [(0, 0), (0xD800, 0xDFFF)]
"""NUL stands for the end token in an automaton, and UTF-8 cannot hold surrogates."""
_NON_ASCII = [(0x80, sys.maxunicode)]
_SPACES = [0x85, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000]
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_CATEGORIES: dict[str, tuple[Ranges, Ranges]] = {
    "DIGIT": ([(48, 57)], _NON_ASCII),
    "WORD": ([(48, 57), (65, 90), (95, 95), (97, 122)], _NON_ASCII),
    "SPACE": ([(9, 13), (32, 32)], [(28, 31), *((c, c) for c in [*_SPACES, 0xFEFF])]),
}
"""For `\\d`, `\\w` and `\\s`: the characters that every dialect matches, and those that some do."""
_ESCAPES = dict(zip(b'"\\\b\f\n\r\t', '"\\bfnrt', strict=True))
"""The characters that JSON escapes with a backslash and one letter, and that letter."""
_STARTS = [(parser.AT, parser.AT_BEGINNING), (parser.AT, parser.AT_BEGINNING_STRING)]
_ENDS = [(parser.AT, parser.AT_END), (parser.AT, parser.AT_END_STRING)]
_REPEATS = parser.MAX_REPEAT, parser.MIN_REPEAT
_SETS = parser.LITERAL, parser.NOT_LITERAL, parser.ANY, parser.IN
_UNSUPPORTED = {
    "AT": "\\b, or an anchor that is not at an end",
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
}


def literal(text: str) -> str:
    """Returns the pattern that matches only this text."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def either(*choices: str | None) -> str | None:
    """Joins patterns as alternatives. None, given or returned, is a pattern that never matches."""
    live = list(dict.fromkeys(choice for choice in choices if choice is not None))
    return f"(?:{'|'.join(live)})" if live else None


def repeated(pattern: str | None, least: int, most: int | None) -> str | None:
    """Repeats a pattern from `least` to `most` times. None is a pattern that never matches."""
    if most is not None and most < least:
        return None
    if pattern is None:
        return None if least else ""
    return f"(?:{pattern}){{{least},{'' if most is None else most}}}"


def regex_pattern(regex: object) -> str:
    """Returns the pattern of the texts that a Python regex matches in full."""
    parsed = _parse(regex)
    return _Translator(parsed.state.flags, in_json=False).sequence(parsed, True, True)


def string_pattern(regex: str, least: int, most: int | None) -> str | None:
    """Returns the pattern of what may stand between the quotes of a JSON string.

    The string has `least` to `most` characters, and the regex matches somewhere in it, as JSON
    Schema's `pattern` asks. The result is None if there is no such string.
    """
    parsed = _parse(regex)
    bare, padded = (_Translator(parsed.state.flags, True, around) for around in ("", _ANYTHING))
    pattern = padded.sequence(parsed, True, True)
    anchored, (low, high) = pattern == bare.sequence(parsed, True, True), parsed.getwidth()
    if low >= least and (most is None or (anchored and high <= most)):
        return pattern
    # Otherwise the lengths can be enforced only in a regex of the form ^x{m,n}$.
    single = len(parsed) == 3 and parsed[0] in _STARTS and parsed[2] in _ENDS
    if not single or parsed[1][0] not in _REPEATS or (body := parsed[1][1][2]).getwidth() != (1, 1):
        raise OptionError(
            "minLength and maxLength cannot be enforced beside this pattern or format. Leave them "
            "out, or give a pattern that counts."
        )
    low, high = max(low, least), high if most is None else min(high, most)
    inner = bare.sequence(body, False, False)
    return repeated(inner, low, high if high < parser.MAXREPEAT else None)


def _parse(regex: object) -> parser.SubPattern:
    regex, flags = (regex.pattern, regex.flags) if isinstance(regex, re.Pattern) else (regex, 0)
    if not isinstance(regex, str):
        raise OptionError(f"A regex must be a string, not {regex!r:.80}.")
    try:
        with warnings.catch_warnings(action="error"):  # such as for another dialect's [[:alpha:]]
            return parser.parse(regex, flags)
    except (re.error, Warning, RecursionError, OverflowError, ValueError) as error:
        raise OptionError(f"{regex!r:.80} is not a valid Python regex: {error}.") from None


@dataclass(frozen=True)
class _Translator:
    """Translates the tree of Python's regex parser, whose items are an opcode and its details."""

    flags: int
    in_json: bool
    """Whether the text is the inside of a JSON string, where some characters must be escaped."""
    around: str = ""
    """The pattern of what may come before or after the match, at an end that has no anchor."""
    depth: int = 0

    def __post_init__(self) -> None:
        if self.depth > _MAX_DEPTH:
            raise OptionError(f"The regex nests over {_MAX_DEPTH} deep.")
        if unknown := re.RegexFlag(self.flags) & ~(re.UNICODE | re.ASCII | re.DOTALL | re.VERBOSE):
            raise OptionError(f"The regex's flag {unknown.name} cannot be enforced. Leave it out.")

    def sequence(self, parsed: parser.SubPattern, first: bool, last: bool) -> str:
        """Translates a run of items. `first` and `last` say whether it starts or ends the regex."""
        items = list(parsed)
        if first and items and items[0] in _STARTS:
            items, first = items[1:], False
        if last and items and items[-1] in _ENDS:
            items, last = items[:-1], False
        ends = ((first and i == 0, last and i == len(items) - 1) for i in range(len(items)))
        inner = replace(self, depth=self.depth + 1)
        parts = [inner._item(kind, of, *at) for (kind, of), at in zip(items, ends, strict=True)]
        return "".join(parts) if items else self.around * (first or last)

    def _item(self, kind: int, details: Any, first: bool, last: bool) -> str:
        if kind is parser.BRANCH:
            return str(either(*(self.sequence(branch, first, last) for branch in details[1])))
        if kind is parser.SUBPATTERN:
            inner = replace(self, flags=(self.flags | details[1]) & ~details[2])
            return inner.sequence(details[3], first, last)
        if kind in _REPEATS:
            least, most, body = details
            body = self.sequence(body, False, False)
            pattern = str(repeated(body, least, None if most is parser.MAXREPEAT else most))
        elif kind in _SETS:
            pattern = _character_class(self._characters(kind, details), self.in_json)
        else:
            name = _UNSUPPORTED.get(str(kind), str(kind).lower().replace("_", " "))
            raise OptionError(f"The regex has {name}, which cannot be enforced. Leave it out.")
        return self.around * first + pattern + self.around * last

    def _characters(self, kind: int, details: Any) -> Ranges:
        if kind is parser.ANY:
            return _complement([] if self.flags & re.DOTALL else _LINE_ENDS)
        members = details if kind is parser.IN else [(parser.LITERAL, details)]
        negated = kind is parser.NOT_LITERAL or members[0][0] is parser.NEGATE
        ranges = [part for sort, value in members for part in _member_ranges(sort, value, negated)]
        return _complement(ranges) if negated else ranges


def _member_ranges(kind: int, value: Any, widest: bool) -> Ranges:
    """The characters of a class's member in any dialect if `widest`, or else in all of them."""
    if kind is not parser.CATEGORY:
        return {parser.LITERAL: [(value, value)], parser.RANGE: [value]}.get(kind, [])
    always, sometimes = _CATEGORIES[str(value).rpartition("_")[2]]
    if "_NOT_" in str(value):
        return _complement(always if widest else always + sometimes)
    return always + sometimes if widest else always


def _complement(ranges: Ranges) -> Ranges:
    others, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, sys.maxunicode + 1)]:
        others += [(start, low - 1)] * (start < low)
        start = max(start, high + 1)
    return others


def _character_class(ranges: Ranges, in_json: bool) -> str:
    escaped = [(1, 31), *((c, c) for c in _ESCAPES)] * in_json
    plain = _complement(_complement(ranges) + _UNWRITABLE + escaped)
    spans = "".join("-".join(literal(chr(c)) for c in dict.fromkeys(span)) for span in plain)
    letters = [x for c, x in _ESCAPES.items() if any(low <= c <= high for low, high in ranges)]
    escapes = f"\\\\[{literal(''.join(letters))}]" if in_json and letters else None
    if not (pattern := either(f"[{spans}]" if plain else None, escapes)):
        raise OptionError("The regex asks for a character that cannot be written, such as NUL.")
    return pattern


CHARACTER = _character_class([(0, sys.maxunicode)], in_json=True)
"""The pattern of any one character inside a JSON string."""
_ANYTHING = f"{CHARACTER}*"
