"""The temperature and filters under which some tokens are likeliest."""

import functools
from typing import Any, NamedTuple

import numpy as np

from specjax.measure.auditing.claims import Sampler
from specjax.measure.auditing.ladder import Ladder

_FILTERS = {
    "min_p": (0.0, 0.001, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5),
    "top_p": (1.0, 0.995, 0.99, 0.98, 0.97, 0.95, 0.92, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5),
    "top_k": (0, 200, 100, 64, 50, 40, 30, 20, 15, 10, 8, 5, 4, 3, 2, 1),
}
_PRICE = 6.0
"""Nats that a filter must gain over the whole sample."""
_STRAY = 0.02
"""The share of tokens that the fit lets escape the filters, for noise at their edges."""


class Fit(NamedTuple):
    sampler: Sampler
    temperature_last: bool
    """Whether the filters saw the unscaled logits, as in llama.cpp."""


def best_fit(ladder: Ladder) -> Fit:
    """By maximum likelihood, one setting at a time, from each filter first and in each order."""
    ladder = ladder._replace(gaps=ladder.gaps.astype(np.float32))
    own = ladder.at_chosen(ladder.gaps)

    @functools.lru_cache(maxsize=4)
    def masses(temperature: float) -> np.ndarray:
        return np.maximum(np.where(ladder.ends, 0, ladder.weights(temperature)).cumsum(-1), 1e-35)

    @functools.cache
    def last_kept(name: str, value: float, top_k: int, filtered_at: float) -> np.ndarray:
        changes: Any = {"top_k": top_k, name: value}
        kept = ladder.gaps >= ladder.cut(Sampler(**changes), filtered_at)[:, None]
        return kept.shape[1] - 1 - kept[:, ::-1].argmax(-1)

    @functools.cache
    def score(fit: Fit) -> float:
        sampler, mass = fit.sampler, masses(fit.sampler.temperature)
        on = [name for name, values in _FILTERS.items() if getattr(sampler, name) != values[0]]
        at = 1.0 if fit.temperature_last else sampler.temperature
        lasts = [last_kept(n, getattr(sampler, n), sampler.top_k * (n == "top_p"), at) for n in on]
        last = np.min([np.full(len(own), mass.shape[1] - 1), *lasts], 0)
        inside = (ladder.chosen <= last) / mass[np.arange(len(own)), last]
        shares = np.log((1 - _STRAY) * inside + _STRAY / mass[:, -1])
        return (np.maximum(own / sampler.temperature, -80) + shares).sum() - _PRICE * len(on)

    def improved(fit: Fit, name: str, values: Any) -> Fit:
        samplers = (fit.sampler._replace(**{name: value}) for value in values)
        return max(fit, *(fit._replace(sampler=sampler) for sampler in samplers), key=score)

    def climbed(fit: Fit, first: str) -> Fit:
        for name in [first, *_FILTERS, *_FILTERS]:
            fit = improved(fit, name, _FILTERS[name])
            for step in 0.2, 0.05, 0.01:
                while (better := improved(fit, "temperature", _around(fit, step))) != fit:
                    fit = better
        return fit

    starts = [(Fit(Sampler(), last), name) for last in (False, True) for name in _FILTERS]
    return max((climbed(*start) for start in starts), key=score)


def _around(fit: Fit, step: float) -> list[float]:
    return [round(min(max(fit.sampler.temperature + s, 0.02), 10), 2) for s in (-step, step)]
