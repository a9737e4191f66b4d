"""Times single passes of a model."""

import statistics
from collections.abc import Iterable
from time import perf_counter

import jax
import numpy as np
from jaxtyping import Array, PyTree

from specjax.generation.capacity import MIN_CAPACITY
from specjax.models import Model, Target, as_target
from specjax.models.shortlist import for_drafting
from specjax.ops import Block
from specjax.programs import program

REPEATS = 7
"""Timings of each pass. Their median is taken, so three slow ones do no harm."""
_CONTEXT = 128
"""The tokens before a timed pass: about a short prompt and part of its answer."""


def time_passes(model: Target, widths: Iterable[int], context: int = _CONTEXT) -> dict[int, float]:
    """The median seconds that one pass takes over each number of tokens, after a context.

    The widths take turns, so that a slow spell of the machine falls on all alike.
    """
    capacity = min(MIN_CAPACITY, model.context_length)
    cache = model.init_cache(1, capacity)
    times: dict[int, list[float]] = {n: [] for n in sorted(set(widths)) if n <= capacity}
    for _ in range(1 + REPEATS):  # the first time compiles, and is left out
        for n, samples in times.items():
            positions = min(context, capacity - n) + np.arange(n, dtype=np.int32)[None]
            given = model, positions % model.vocab_size, positions, cache
            one_pass, start = _one_pass.jitted(*given), perf_counter()
            _, cache = jax.block_until_ready(one_pass(*given))
            samples.append(perf_counter() - start)
    return {n: statistics.median(samples[1:]) for n, samples in times.items()}


def time_draft_step(draft: Model) -> float:
    """The seconds that a draft model takes for one token, with its shortlist if it has one."""
    return time_passes(as_target(for_drafting(draft)), [1])[1]


@program(donate=["cache"])
def _one_pass(model: Target, tokens: Array, positions: Array, cache: PyTree) -> PyTree:
    output = model.read_block(block := Block(tokens, positions), cache)
    return output.logits, model.commit_block(output.cache, block)
