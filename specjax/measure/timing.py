"""Timings in which the things compared take turns, so that a slow spell falls on all alike."""

import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from specjax.generation.api import checked_job
from specjax.generation.capacity import MIN_CAPACITY
from specjax.generation.completion import Stats
from specjax.generation.request import Prompt
from specjax.models import Model

_ROUNDS_PER_TURN = 4
"""A round choice: few enough that a turn is short next to a change in the machine's speed."""
_REPEATS = 7
"""Timings of each pass: a small odd number, since their median is taken."""
_CONTEXT = 128
"""The tokens before a timed pass: a round number, about a short prompt and part of its answer."""


def interleaved_timing(
    target: Model, prompts: Sequence[Prompt], variants: Mapping[Hashable, Mapping[str, Any]]
) -> Iterator[tuple[Hashable, Stats]]:
    """Completes the prompts as one batch under each variant's options, a few rounds at a time.

    The variant that has written the fewest tokens goes next. Yields a variant's name and the
    stats of each completion as it ends.
    """
    running = {
        name: checked_job(target, prompts, len(prompts), options).run(_ROUNDS_PER_TURN)
        for name, options in variants.items()
    }
    written = dict.fromkeys(variants, 0)
    while running:
        name = min(running, key=written.__getitem__)
        _, piece = next(running[name], (None, None))
        if piece is None:
            del running[name]
            continue
        written[name] += len(piece.tokens)
        if piece.completion:
            yield name, piece.completion.stats


def time_passes(model: Model, widths: Iterable[int], context: int = _CONTEXT) -> dict[int, float]:
    """The median seconds that one pass takes over each number of tokens, after a context."""
    capacity = min(MIN_CAPACITY, model.context_length)
    cache = model.init_cache(1, capacity)
    times: dict[int, list[float]] = {n: [] for n in sorted(set(widths)) if n <= capacity}
    for _ in range(1 + _REPEATS):  # the first time compiles, and is left out
        for n, samples in times.items():
            positions = min(context, capacity - n) + np.arange(n, dtype=np.int32)[None]
            start = perf_counter()
            scored = _model_pass(model, positions % model.vocab_size, positions, cache)
            _, cache = jax.block_until_ready(scored)
            samples.append(perf_counter() - start)
    return {n: statistics.median(samples[1:]) for n, samples in times.items()}


@jax.jit(donate_argnames="cache")
def _model_pass(model: Model, tokens: Array, positions: Array, cache: Any) -> Any:
    return model(tokens, positions, cache)
