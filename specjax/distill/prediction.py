"""The speed-up that a draft's acceptance and cost predict, and how sure that is."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from specjax import theory
from specjax.distill.measuring import alpha_of
from specjax.distill.models import count_weights
from specjax.generation.passes import REPEATS, time_passes
from specjax.models import Head, Pretrained, as_target
from specjax.models.shortlist import for_drafting

_MOST_DRAFTS = 4
"""The formula takes a verify pass to cost what a plain one does. On a CPU it does, up to here."""
_TURNS = 3
"""The models take turns to be timed, so that a slow spell of the machine falls on all alike."""
TIMED_PASSES = _TURNS * (1 + REPEATS)
_CONFIDENCE = 0.95


class Trial(NamedTuple):
    """A draft on the held-out prompts."""

    counts: np.ndarray
    """As in `Measurement`."""
    cost: float
    """The time of one of its steps over that of a pass of the target."""

    def speedup(self, without: int | None = None) -> float:
        """At the best number of drafts, by Leviathan et al. It may leave out one prompt."""
        alpha = alpha_of(self.counts if without is None else np.delete(self.counts, without, 0))
        k = theory.best_num_draft(alpha, self.cost, limit=_MOST_DRAFTS)
        return float(theory.speedup(alpha, k, self.cost))


def step_costs(target: Pretrained, drafts: Sequence[Pretrained | Head]) -> list[float]:
    """A head cannot run alone, so its cost is its share of the weights that a pass reads."""
    if not all(isinstance(draft, Pretrained) for draft in drafts):
        whole = count_weights(target.description, None)
        return [count_weights(draft.description, None) / whole for draft in drafts]
    models = [target, *(as_target(for_drafting(d)) for d in drafts if isinstance(d, Pretrained))]
    turns = [[time_passes(model, [1])[1] for model in models] for _ in range(_TURNS)]
    return [statistics.median(turn[i] / turn[0] for turn in turns) for i in range(1, len(models))]


def predict(before: Trial, after: Trial) -> dict[str, float | None]:
    """The fields of `Result` that speak of speed.

    The margins come from the jackknife over the prompts. Both drafts read the same ones, so that of
    the gain is far smaller than the other two.
    """
    left_out = range(size := len(after.counts))
    old, new = (np.array([trial.speedup(i) for i in left_out]) for trial in (before, after))

    def margin(estimates: np.ndarray) -> float | None:
        error = estimates.std() * np.sqrt(size - 1)
        return float(stdtrit(size - 1, (1 + _CONFIDENCE) / 2) * error) if size > 1 else None

    return {
        "speedup_before": before.speedup(),
        "speedup_after": after.speedup(),
        "margin_before": margin(old),
        "margin_after": margin(new),
        "margin_of_gain": margin(new - old),
    }
