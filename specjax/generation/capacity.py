"""How many tokens a row has room for."""

from collections.abc import Sequence

from specjax.generation.request import Request
from specjax.models import Model

MIN_CAPACITY = 512
"""Most requests fit in this many tokens, and so share one compiled round."""


def longest(requests: Sequence[Request]) -> int:
    """The most tokens that any of them can come to, prompt included."""
    return max(len(r.tokens) + int(r.options.max_new_tokens) for r in requests)


def bucket(tokens: int, target: Model) -> int:
    """Rounded up to a power of two, so that few shapes are compiled."""
    return min(max(MIN_CAPACITY, 1 << (tokens - 1).bit_length()), target.context_length)
