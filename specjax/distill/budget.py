"""How a run spends its steps or its minutes."""

from dataclasses import dataclass

from specjax.distill.settings import Settings, check_count, check_number
from specjax.errors import OptionError

DEFAULT_MINUTES = 30.0

_WARM_UP_STEPS = 10
_DECAY_SHARE = 0.6
_WRITING_SHARE = {"target": 0.5, "text": 0.5, "mix": 0.25, "draft": 0.0}
_ROW_FILL = 0.9


@dataclass(frozen=True)
class Budget:
    """One of the two is set."""

    steps: int | None
    minutes: float | None

    @classmethod
    def of(cls, steps: int | None, minutes: float | None) -> "Budget":
        if steps is not None and minutes is not None:
            raise OptionError("Give a budget of steps or of minutes, not both.")
        if steps is None:
            check_number("minutes", minutes := DEFAULT_MINUTES if minutes is None else minutes)
        else:
            check_count("steps", steps)
        return cls(steps, minutes)

    def data_wanted(self, settings: Settings, closing: float) -> float:
        """How much of the target's data to prepare: tokens for a budget of steps, or else seconds.

        `closing` is the time to keep for the last measurement, which the first one took too.
        """
        share = _WRITING_SHARE[settings.data]
        if self.minutes is not None:
            return share * max(0, 60 * self.minutes - 3 * closing)
        assert self.steps is not None
        trained = self.steps * settings.rows * settings.sequence_length * _ROW_FILL
        return 2 * share * trained / settings.epochs

    def progress(self, step: int, trained: float, committed: float) -> float:
        """The share of training that is done, after `trained` seconds of it.

        `committed` is the time that the whole run has spent or must keep for its end.
        """
        if self.minutes is None:
            assert self.steps is not None
            return min(1, step / self.steps)
        left = max(0, 60 * self.minutes - committed)
        return trained / (trained + left) if step else 0.0


def learning_rate(peak: float, step: int, progress: float) -> float:
    """Warms up, holds, and falls to zero. A larger budget takes up the plateau again.

    >>> [round(learning_rate(1.0, step, step / 100), 2) for step in (0, 9, 40, 70, 100)]
    [0.1, 1.0, 1.0, 0.5, 0.0]
    """
    return peak * min(1.0, (step + 1) / _WARM_UP_STEPS, (1 - progress) / _DECAY_SHARE)
