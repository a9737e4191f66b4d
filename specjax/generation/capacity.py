"""How many tokens a row has room for, and how many top logprobs beside each."""

import functools
from collections.abc import Sequence

from specjax import ops
from specjax.decode import State
from specjax.generation.request import Request
from specjax.machine import Device, free_memory
from specjax.models import Model, Target
from specjax.ops import sparse

MIN_CAPACITY = 512
"""Most requests fit in this many tokens, and so share one compiled round."""
_ROOM = {"cpu": (2**15, 1 / 4), "accelerator": (2**13, 1 / 16)}
"""The most tokens that a row gets room for unasked, and the share of the free memory that may go to
it. An accelerator gets less, since it claims the memory at once."""
_MOST_SLOTS = 2**17
"""The room of all rows together. Each dispatch copies 12 bytes for each token of it to the host."""
_CLEARED_BYTES = 2**25
"""What a CPU clears for each call stays within this, which takes a few milliseconds."""
_MIN_TOP = 8
"""Finding this many of the likeliest tokens costs about what finding one does."""


def longest(requests: Sequence[Request]) -> int:
    """The most tokens that any of them can come to, prompt and a last tree included."""
    return max(len(r.tokens) + int(r.options.max_new_tokens) + r.options.tree for r in requests)


def bucket(tokens: int, target: Model) -> int:
    """Rounded up to a power of two, so that few shapes are compiled."""
    return min(max(MIN_CAPACITY, 1 << (tokens - 1).bit_length()), target.context_length)


def roomy(state: State, target: Target) -> int:
    """A capacity for the likes of a state, with room for later and longer requests too.

    Each capacity is compiled anew, so where spare room costs no time, there is plenty of it.
    """
    capacity, placement = state.tokens.shape[1], target.placement
    if not ops.reads_only_live((state.cache, state.draft)):
        return capacity
    on_cpu = placement.platform == "cpu"
    most, share = _ROOM["cpu" if on_cpu else "accelerator"]
    budget = min(share * _free_at_first(placement.device), free_memory(placement.device) / 3)
    growth = min(budget / placement.bytes_per_device(state), _MOST_SLOTS / state.tokens.size)
    growth = min(growth, _CLEARED_BYTES / sparse.eager_bytes(state)) if on_cpu else growth
    fits = capacity << max(0, int(growth).bit_length() - 1)
    return max(capacity, min(fits, most, target.context_length))


@functools.cache
def _free_at_first(device: Device) -> int:
    """The free memory wavers, and a capacity that followed it would be compiled again and again.

    It is followed only once a state, with a spare row, would take two thirds of it.
    """
    return free_memory(device)


def top_bucket(top_logprobs: int, target: Model) -> int:
    """Likewise for `top_logprobs`, unless it is 0. The host cuts off those that were not wanted."""
    rounded = max(_MIN_TOP, 1 << (top_logprobs - 1).bit_length())
    return min(rounded, target.vocab_size) if top_logprobs else 0
