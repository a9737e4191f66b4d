"""Finds the temperature and filters under which the written tokens are likeliest."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from specjax.measure.auditing.binning import MAX_EXPONENT, BinnedLogits
from specjax.measure.auditing.claims import Sampler

_FILTERS = {
    "min_p": (0.0, 0.001, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5),
    "top_p": (1.0, 0.995, 0.99, 0.98, 0.97, 0.95, 0.92, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5),
    "top_k": (0, 200, 100, 64, 50, 40, 30, 20, 15, 10, 8, 5, 4, 3, 2, 1),
}
"""The values to try for each filter: those that people commonly set. The first turns it off."""
_FILTER_PENALTY = 6.0
"""The nats that a filter must gain over the whole sample, so that chance alone fits none."""
_ESCAPE_RATE = 0.02
"""The share of tokens that the fit lets escape the filters, to allow for noise at their edges."""
_STEPS, _COLDEST, _HOTTEST = (0.2, 0.05, 0.01), 0.02, 10
"""The search for a temperature takes these steps, from coarse to fine, within these limits."""


class Fit(NamedTuple):
    sampler: Sampler
    temperature_last: bool
    """Whether the filters saw the unscaled logits, as in llama.cpp."""

    @property
    def filtered_at(self) -> float:
        """The temperature of the logits that the filters see."""
        return 1.0 if self.temperature_last else self.sampler.temperature


def best_fit(logits: BinnedLogits) -> Fit:
    """Maximises the likelihood one setting at a time, from each filter first and in each order."""
    logits = logits._replace(gaps=logits.gaps.astype(np.float32))
    written = logits.at_chosen(logits.gaps)

    @functools.lru_cache(maxsize=4)
    def masses(temperature: float) -> np.ndarray:
        weights = np.where(logits.is_end, 0, logits.weights(temperature))
        return np.maximum(weights.cumsum(-1), 1e-35)

    @functools.cache
    def last_kept(name: str, value: float, top_k: int, filtered_at: float) -> np.ndarray:
        """The last bin that one filter keeps. Top-p is a share of what top-k leaves."""
        changes: dict[str, Any] = {"top_k": top_k, name: value}
        kept = logits.gaps >= logits.cutoff(Sampler(**changes), filtered_at)[:, None]
        return kept.shape[1] - 1 - kept[:, ::-1].argmax(-1)

    @functools.cache
    def score(fit: Fit) -> float:
        """The log-likelihood of the tokens, less a penalty for each filter that is on."""
        sampler, mass, at = fit.sampler, masses(fit.sampler.temperature), fit.filtered_at
        on = [name for name, values in _FILTERS.items() if getattr(sampler, name) != values[0]]
        lasts = [last_kept(n, getattr(sampler, n), sampler.top_k * (n == "top_p"), at) for n in on]
        last = np.min([np.full(len(written), mass.shape[1] - 1), *lasts], 0)
        inside = (logits.chosen <= last) / mass[np.arange(len(written)), last]
        shares = np.log((1 - _ESCAPE_RATE) * inside + _ESCAPE_RATE / mass[:, -1])
        scaled = np.maximum(written / sampler.temperature, -MAX_EXPONENT)
        return (scaled + shares).sum() - _FILTER_PENALTY * len(on)

    def improved(fit: Fit, name: str, values: Iterable[Any]) -> Fit:
        samplers = (fit.sampler._replace(**{name: value}) for value in values)
        return max(fit, *(fit._replace(sampler=sampler) for sampler in samplers), key=score)

    def coordinate_ascent(fit: Fit, first: str) -> Fit:
        for name in [first, *_FILTERS, *_FILTERS]:
            fit = improved(fit, name, _FILTERS[name])
            for step in _STEPS:
                while (better := improved(fit, "temperature", _neighbours(fit, step))) != fit:
                    fit = better
        return fit

    orders = Fit(Sampler(), temperature_last=False), Fit(Sampler(), temperature_last=True)
    return max((coordinate_ascent(fit, name) for fit in orders for name in _FILTERS), key=score)


def _neighbours(fit: Fit, step: float) -> list[float]:
    temperatures = fit.sampler.temperature - step, fit.sampler.temperature + step
    return [round(min(max(value, _COLDEST), _HOTTEST), 2) for value in temperatures]
