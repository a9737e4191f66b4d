"""Python's regexes as patterns for outlines-core, each set of characters spelt out.

Where dialects differ, as on `\\w`, a pattern keeps only what all of them match.
"""

import re
import warnings
from dataclasses import dataclass, replace
from re import _parser as parser  # type: ignore[attr-defined]
from typing import Any

from specjax.errors import OptionError

Ranges = list[tuple[int, int]]

_MAX_DEPTH = 100
_LAST = 0x10FFFF
_NEVER = [(0, 0), (0xD800, 0xDFFF)]  # the automaton's own mark, and what UTF-8 cannot hold
_WIDE = [(0x80, _LAST)]
_SPACES = [0x85, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000]
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_CATEGORIES: dict[str, tuple[Ranges, Ranges]] = {  # what each surely has, and may also have
    "DIGIT": ([(48, 57)], _WIDE),
    "WORD": ([(48, 57), (65, 90), (95, 95), (97, 122)], _WIDE),
    "SPACE": ([(9, 13), (32, 32)], [(28, 31), *((c, c) for c in [*_SPACES, 0xFEFF])]),
}
_ESCAPES = dict(zip(b'"\\\b\f\n\r\t', '"\\bfnrt', strict=True))
_STARTS = [(parser.AT, parser.AT_BEGINNING), (parser.AT, parser.AT_BEGINNING_STRING)]
_ENDS = [(parser.AT, parser.AT_END), (parser.AT, parser.AT_END_STRING)]
_REPEATS = parser.MAX_REPEAT, parser.MIN_REPEAT
_SETS = parser.LITERAL, parser.NOT_LITERAL, parser.ANY, parser.IN
_NAMES = {
    "AT": "\\b, or an anchor that is not at an end",
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
}


def literal(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def either(*choices: str | None) -> str | None:
    """None stands for a pattern that nothing matches."""
    live = list(dict.fromkeys(choice for choice in choices if choice is not None))
    return f"(?:{'|'.join(live)})" if live else None


def repeated(pattern: str, least: int, most: int | None) -> str:
    return f"(?:{pattern}){{{least},{'' if most is None else most}}}"


def regex_pattern(regex: object) -> str:
    """Of texts that the regex matches whole."""
    parsed = _parse(regex)
    return _Speller(parsed.state.flags, in_json=False).sequence(parsed, True, True)


def string_pattern(regex: str, least: int, most: int | None) -> str | None:
    """Of the inside of JSON strings, of such a length, in which the regex finds a match."""
    parsed = _parse(regex)
    whole, loose = (_Speller(parsed.state.flags, True, around) for around in ("", _ANYTHING))
    pattern = loose.sequence(parsed, True, True)
    anchored, (low, high) = pattern == whole.sequence(parsed, True, True), parsed.getwidth()
    if low >= least and (most is None or (anchored and high <= most)):
        return pattern
    single = len(parsed) == 3 and parsed[0] in _STARTS and parsed[2] in _ENDS
    if not single or parsed[1][0] not in _REPEATS or (body := parsed[1][1][2]).getwidth() != (1, 1):
        raise OptionError(
            "minLength and maxLength cannot be enforced beside this pattern or format. Leave them "
            "out, or give a pattern that counts."
        )
    low, high = max(low, least), high if most is None else min(high, most)
    inner = whole.sequence(body, False, False)
    return repeated(inner, low, high if high < parser.MAXREPEAT else None) if low <= high else None


def _parse(regex: object) -> Any:
    if isinstance(regex, re.Pattern):
        regex, flags = regex.pattern, regex.flags
    else:
        flags = 0
    if not isinstance(regex, str):
        raise OptionError(f"A regex must be a string, not {regex!r:.80}.")
    try:
        with warnings.catch_warnings(action="error"):  # such as for another dialect's [[:alpha:]]
            return parser.parse(regex, flags)
    except (re.error, Warning, RecursionError, OverflowError, ValueError) as error:
        raise OptionError(f"{regex!r:.80} is not a valid Python regex: {error}.") from None


@dataclass(frozen=True)
class _Speller:
    flags: int
    in_json: bool
    around: str = ""
    """What may come beyond an end that has no anchor."""
    depth: int = 0

    def __post_init__(self) -> None:
        if self.depth > _MAX_DEPTH:
            raise OptionError(f"The regex nests over {_MAX_DEPTH} deep.")
        if unknown := re.RegexFlag(self.flags) & ~(re.UNICODE | re.ASCII | re.DOTALL | re.VERBOSE):
            raise OptionError(f"The regex's flag {unknown.name} cannot be enforced. Leave it out.")

    def sequence(self, parsed: Any, first: bool, last: bool) -> str:
        """`first` and `last` say whether it may lie at an end of the text."""
        items = list(parsed)
        if first and items and items[0] in _STARTS:
            items, first = items[1:], False
        if last and items and items[-1] in _ENDS:
            items, last = items[:-1], False
        ends = ((first and i == 0, last and i == len(items) - 1) for i in range(len(items)))
        inner = replace(self, depth=self.depth + 1)
        parts = [inner._item(kind, of, *at) for (kind, of), at in zip(items, ends, strict=True)]
        return "".join(parts) if items else self.around * (first or last)

    def _item(self, kind: Any, details: Any, first: bool, last: bool) -> str:
        if kind is parser.BRANCH:
            return str(either(*(self.sequence(branch, first, last) for branch in details[1])))
        if kind is parser.SUBPATTERN:
            inner = replace(self, flags=(self.flags | details[1]) & ~details[2])
            return inner.sequence(details[3], first, last)
        if kind in _REPEATS:
            least, most, body = details
            body = self.sequence(body, False, False)
            pattern = repeated(body, least, None if most is parser.MAXREPEAT else most)
        elif kind in _SETS:
            pattern = _one_of(self._characters(kind, details), self.in_json)
        else:
            name = _NAMES.get(str(kind), str(kind).lower().replace("_", " "))
            raise OptionError(f"The regex has {name}, which cannot be enforced. Leave it out.")
        return self.around * first + pattern + self.around * last

    def _characters(self, kind: Any, details: Any) -> Ranges:
        if kind is parser.ANY:
            return _without([] if self.flags & re.DOTALL else _LINE_ENDS)
        members = details if kind is parser.IN else [(parser.LITERAL, details)]
        negated = kind is parser.NOT_LITERAL or members[0][0] is parser.NEGATE
        ranges = [part for sort, value in members for part in _member(sort, value, negated)]
        return _without(ranges) if negated else ranges


def _member(kind: Any, value: Any, generous: bool) -> Ranges:
    if kind is not parser.CATEGORY:
        return {parser.LITERAL: [(value, value)], parser.RANGE: [value]}.get(kind, [])
    sure, doubtful = _CATEGORIES[str(value).rpartition("_")[2]]
    if "_NOT_" in str(value):
        return _without(sure if generous else sure + doubtful)
    return sure + doubtful if generous else sure


def _without(ranges: Ranges) -> Ranges:
    """All other characters."""
    others, start = [], 0
    for low, high in [*sorted(ranges), (_LAST + 1, _LAST + 1)]:
        others += [(start, low - 1)] * (start < low)
        start = max(start, high + 1)
    return others


def _one_of(ranges: Ranges, in_json: bool) -> str:
    escaped = [(1, 31), *((c, c) for c in _ESCAPES)] * in_json
    plain = _without(_without(ranges) + _NEVER + escaped)
    spelt = "".join("-".join(literal(chr(c)) for c in dict.fromkeys(span)) for span in plain)
    letters = [x for c, x in _ESCAPES.items() if any(low <= c <= high for low, high in ranges)]
    escapes = f"\\\\[{literal(''.join(letters))}]" if in_json and letters else None
    if not (pattern := either(f"[{spelt}]" if plain else None, escapes)):
        raise OptionError("The regex asks for a character that cannot be written, such as NUL.")
    return pattern


CHARACTER = _one_of([(0, _LAST)], in_json=True)
"""One of a JSON string's."""
_ANYTHING = f"{CHARACTER}*"
