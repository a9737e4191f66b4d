"""The cost of one pass of a model over N tokens: why speculation can pay at all."""

import statistics
from collections.abc import Iterable
from time import perf_counter
from typing import Any

import jax
import numpy as np

from specjax.generation.capacity import MIN_CAPACITY
from specjax.models import Model

_REPEATS = 7


@jax.jit(donate_argnames="cache")
def _score(model: Model, tokens: Any, positions: Any, cache: Any) -> Any:
    return model(tokens, positions, cache)


def time_passes(model: Model, widths: Iterable[int], context: int = 128) -> dict[int, float]:
    """Median seconds to score each number of tokens at once, after a context."""
    capacity = min(MIN_CAPACITY, model.context_length)
    cache = model.init_cache(1, capacity)
    times: dict[int, list[float]] = {n: [] for n in sorted(set(widths)) if n <= capacity}
    for _ in range(1 + _REPEATS):  # the first compiles; widths take turns, so that drift hits all
        for n, samples in times.items():
            positions = min(context, capacity - n) + np.arange(n, dtype=np.int32)[None]
            start = perf_counter()
            scored = _score(model, positions % model.vocab_size, positions, cache)
            _, cache = jax.block_until_ready(scored)
            samples.append(perf_counter() - start)
    return {n: statistics.median(samples[1:]) for n, samples in times.items()}
