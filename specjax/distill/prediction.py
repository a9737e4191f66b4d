"""The speed-up that a draft's acceptance and cost predict, and how sure that is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from specjax import theory
from specjax.distill.measuring import alpha_of
from specjax.distill.models import count_weights
from specjax.generation.passes import REPEATS, time_draft_step, time_passes
from specjax.models import Head, Pretrained

_MOST_DRAFTS = 4
"""The most drafts that are considered. Up to here, a verify pass costs little more on a CPU."""
_TURNS = 3
"""The models take turns to be timed, so that a slow spell of the machine falls on all alike."""
TIMED_PASSES = _TURNS * (1 + REPEATS)
_CONFIDENCE = 0.95


class Trial(NamedTuple):
    """A draft on the held-out prompts."""

    counts: np.ndarray
    """As in `Measurement`."""
    cost: float
    """The time that each of its drafts adds to a round, over that of a plain pass."""

    def speedup(self, without: int | None = None) -> float:
        """At the best number of drafts, by Leviathan et al. It may leave out one prompt."""
        alpha = alpha_of(self.counts if without is None else np.delete(self.counts, without, 0))
        k = theory.best_num_draft(alpha, self.cost, limit=_MOST_DRAFTS)
        return float(theory.speedup(alpha, k, self.cost))


def step_costs(target: Pretrained, drafts: Sequence[Pretrained | Head]) -> list[float]:
    """What each drafted token adds to a round: a step of the draft, and a wider verify pass.

    A head cannot run alone, so its step is taken to cost its share of the weights. A block drafter
    takes one step for all its drafts.
    """

    def one_turn() -> list[float]:
        passes = time_passes(target, [1, 1 + _MOST_DRAFTS])
        widening = max(0, passes[max(passes)] / passes[1] - 1) / _MOST_DRAFTS
        whole = count_weights(target.description, None)
        steps = [
            time_draft_step(draft) / passes[1]
            if isinstance(draft, Pretrained)
            else count_weights(draft.description, None) / whole / _drafts_in_a_step(draft)
            for draft in drafts
        ]
        return [step + widening for step in steps]

    return np.median([one_turn() for _ in range(_TURNS)], 0).tolist()


def _drafts_in_a_step(head: Head) -> int:
    return min(head.config.drafts, _MOST_DRAFTS)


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
