"""How a run spends its steps or its minutes."""

import math
from dataclasses import dataclass, replace

from specjax.distill.forecast import Forecast
from specjax.distill.settings import Settings, check_count, check_number
from specjax.errors import OptionError

DEFAULT_MINUTES = 30.0

_WARM_UP_STEPS = 10
"""Adam's second moment needs a few steps before its full rate is safe."""
_DECAY_SHARE = 0.6
"""The last part of a run, over which the rate falls to zero."""
_TARGET_SHARE = {"target": 1.0, "text": 1.0, "mix": 0.5, "draft": 0.0}
"""For each source of data, the share of the shards that come from the corpus."""
_WRITING_SHARE, _MOST_WRITING = 0.5, 0.6
"""Writing data is meant to take the first share of the minutes, and may take at most the second
share of the time that is left when it begins."""
_ROW_FILL = 0.9
"""About this share of a packed row is tokens, and the rest is padding."""
_ADVICE_MARGIN = 1.4
"""A refusal asks for this much more than the estimate, which is rough and differs at each start."""
_MEASURING_SHARE = 1 / 6
"""The most that the first measurement may take of the time that the run has to spare."""
_RESERVE_MARGIN = 1.25
"""The time that is kept for the last measurement, over the time that the first one took."""
_SLOWEST_MEASUREMENT, _SMALL_SHARE = 3, 0.05
"""A draft that is accepted less often needs up to three times the rounds. That much is kept too,
where it is a small share of the budget."""


@dataclass(frozen=True)
class Budget:
    """Exactly one of `steps` and `minutes` is set."""

    steps: int | None
    minutes: float | None
    reserve: float = 0.0
    """The seconds that are kept for the last measurement."""
    overhead: float = 0.0
    """The seconds that are kept, while data is written, for one step and its evaluations."""

    @classmethod
    def of(cls, steps: int | None, minutes: float | None) -> "Budget":
        if steps is not None and minutes is not None:
            raise OptionError("Give a budget of steps or of minutes, not both.")
        if steps is None:
            check_number("minutes", minutes := DEFAULT_MINUTES if minutes is None else minutes)
        else:
            check_count("steps", steps)
        return cls(steps, minutes)

    @property
    def deadline(self) -> float:
        """The second of the run by which it is to end."""
        return 60 * (self.minutes or math.inf)

    def writing_deadline(self, start: float) -> float:
        """The second of the run by which all data is to be written, if that begins at `start`."""
        return start + _MOST_WRITING * (self.deadline - start - self.overhead - self.reserve)

    def require(self, needs: Forecast, spent: float, settings: Settings) -> None:
        """Refuses minutes that would not cover the stages of a run, after `spent` seconds."""
        if (least := spent + needs.total) <= self.deadline:
            return
        stages = {"loading and timing": spent, "writing data": needs.writing}
        stages |= {"measuring": 2 * needs.measuring + needs.predicting}
        stages |= {"choosing layers": needs.cutting}
        stages |= {"one step with its evaluations": needs.training}
        listed = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in stages.items() if seconds)
        enough = math.ceil(_ADVICE_MARGIN * least / 30) / 2
        raise OptionError(
            f"minutes={self.minutes:g} is too little for these models, at this machine's present "
            f"speed ({listed}). Give at least --minutes {enough:g} with --held-out "
            f"{settings.held_out} --shard-size {settings.shard_size}, and far more to train well. "
            "Or give --steps, or lower those sizes or --max-new-tokens."
        )

    def measuring_seconds(self, needs: Forecast, spent: float) -> float:
        """How long the first measurement may take."""
        return needs.measuring + _MEASURING_SHARE * max(0, self.deadline - spent - needs.total)

    def reserving(self, measured: float, predicting: float) -> "Budget":
        """Keeps time for the last measurement, given that of the first, and for the prediction."""
        ample = min(_SLOWEST_MEASUREMENT * measured, _SMALL_SHARE * self.deadline)
        return replace(self, reserve=max(_RESERVE_MARGIN * measured, ample) + predicting)

    def data_wanted(self, settings: Settings) -> float:
        """How much data to prepare: tokens for a budget of steps, or else seconds of writing."""
        share = _TARGET_SHARE[settings.data]
        if self.steps:
            trained = self.steps * settings.rows * settings.sequence_length * _ROW_FILL
            return share * trained / settings.epochs
        # The held-out responses and the first measurement took about as long as the last will.
        return _WRITING_SHARE * share * max(0, 60 * (self.minutes or 0) - 3 * self.reserve)

    def progress(self, step: int, trained: float, committed: float) -> float:
        """The share of training that is done, after `trained` seconds of it.

        `committed` is the time that the whole run has spent, and that its loop must keep in hand.
        """
        if self.steps:
            return min(1, step / self.steps)
        left = max(0, 60 * (self.minutes or 0) - committed - self.reserve)
        return trained / (trained + left) if step else 0.0


def learning_rate(peak: float, step: int, progress: float) -> float:
    """Warms up, holds, and falls to zero. A run that is extended goes back to the peak.

    >>> [round(learning_rate(1.0, step, step / 100), 2) for step in (0, 9, 40, 70, 100)]
    [0.1, 1.0, 1.0, 0.5, 0.0]
    """
    return peak * min(1.0, (step + 1) / _WARM_UP_STEPS, (1 - progress) / _DECAY_SHARE)
