"""Builds regex patterns of the JSON numbers in a range."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from specjax.errors import OptionError
from specjax.grammar.patterns import either, literal

BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"

_INTEGER_DIGITS = 19
"""The most digits of an integer: enough for any signed 64-bit value."""
_FLOAT_DIGITS = 15
"""The most digits of a bounded number. A float64 tells apart all decimals of this length."""
_MAX_DECIMALS = 10
"""The most decimal places of a bounded number. Each count of them adds its own patterns."""
_MAX_MULTIPLES = 1000
"""`multipleOf` is enforced by listing every value, so this keeps its pattern short."""
_UNBOUNDED = r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]{1,15})?(?:[eE][+-]?[0-9]{1,2})?"
"""A number with no bounds. Its exponent has at most two digits, so it is finite as a float64."""


def number_pattern(schema: Mapping[str, Any], whole: bool) -> str | None:
    """Returns the pattern of a schema's numbers (integers if `whole`), or None if it has none."""
    if schema.get("multipleOf", 1) != 1:
        return _multiples(schema)
    if whole or "multipleOf" in schema:
        return either(*_fixed_point(schema, 0, _INTEGER_DIGITS))
    if not any(name in schema for name in BOUNDS):
        return _UNBOUNDED
    decimals = range(_MAX_DECIMALS + 1)
    return either(*(p for places in decimals for p in _fixed_point(schema, places, _FLOAT_DIGITS)))


def _multiples(schema: Mapping[str, Any]) -> str | None:
    step, (low, high) = schema["multipleOf"], _limits(schema, 0, _INTEGER_DIGITS)
    if step != int(step) or high - low > step * _MAX_MULTIPLES:
        raise OptionError(
            f"multipleOf can be enforced only if it is whole, and if a minimum and a maximum leave "
            f"at most {_MAX_MULTIPLES} values."
        )
    return either(*map(str, range(low + -low % int(step), high + 1, int(step))))


def _limits(schema: Mapping[str, Any], places: int, digits: int) -> tuple[int, int]:
    """The least and the greatest value, in units of the last decimal place."""
    low, high = 1 - 10**digits, 10**digits - 1
    for name in schema.keys() & BOUNDS:
        value, strict = Fraction(str(schema[name])) * 10**places, name.startswith("exclusive")
        if name.endswith("inimum"):
            low = max(low, math.floor(value) + 1 if strict else math.ceil(value))
        else:
            high = min(high, math.ceil(value) - 1 if strict else math.floor(value))
    return low, high


def _fixed_point(schema: Mapping[str, Any], places: int, digits: int) -> Iterator[str]:
    """Yields patterns of the numbers with exactly `places` decimals: one per sign and length."""
    low, high = _limits(schema, places, digits)
    for sign, least, most in ("", max(low, 0), high), ("-", max(-high, 1), -low):
        for size in range(places + 1, digits + 1):
            ends = max(least, 10 ** (size - 1) * (size > places + 1)), min(most, 10**size - 1)
            if ends[0] <= ends[1]:
                texts = (f"{end:0{size}}" for end in ends)
                numerals = (f"{t[:-places]}.{t[-places:]}" if places else t for t in texts)
                yield sign + _between(*numerals)


def _between(low: str, high: str) -> str:
    """The pattern of the numerals from `low` to `high`, which have the same length and decimals."""
    if low == high:
        return literal(low)
    if low[0] == high[0]:
        return literal(low[0]) + _between(low[1:], high[1:])
    zeros, nines = ("".join(c if c == "." else d for c in low[1:]) for d in "09")
    first, last = int(low[0]) + (low[1:] != zeros), int(high[0]) - (high[1:] != nines)
    any_digits = "".join(r"\." if c == "." else "[0-9]" for c in zeros)
    lowest = low[0] + _between(low[1:], nines) if low[1:] != zeros else None
    middle = f"[{first}-{last}]{any_digits}" if first <= last else None
    highest = high[0] + _between(zeros, high[1:]) if high[1:] != nines else None
    return str(either(lowest, middle, highest))
