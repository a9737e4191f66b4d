"""How a run spends its steps or its minutes."""

import math
from dataclasses import dataclass

from specjax.distill.settings import Settings, check_count, check_number
from specjax.errors import OptionError

DEFAULT_MINUTES = 30.0

_WARM_UP_STEPS = 10
"""Adam's second moment needs a few steps before its full rate is safe."""
_DECAY_SHARE = 0.6
"""The last part of a run, over which the rate falls to zero."""
_TARGET_SHARE = {"target": 1.0, "text": 1.0, "mix": 0.5, "draft": 0.0}
"""For each source of data, the share of the shards that come from the corpus."""
_WRITING_SHARE, _LATEST_WRITING = 0.5, 0.75
"""The share of the minutes that is meant for writing data, and the share at which that stops."""
_ROW_FILL = 0.9
"""About this share of a packed row is tokens, and the rest is padding."""


@dataclass(frozen=True)
class Budget:
    """Exactly one of `steps` and `minutes` is set."""

    steps: int | None
    minutes: float | None
    reserve: float = 0.0
    """The seconds that are kept for the last measurement."""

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
    def writing_deadline(self) -> float:
        """The second of the run after which no more data is written."""
        return _LATEST_WRITING * 60 * (self.minutes or math.inf) - self.reserve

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
