"""What `plan` found, and what to do about it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from specjax.figures import panels
from specjax.generation import Stats
from specjax.generation.settings import AUTO

FORMAT_VERSION = 1

_WORTHWHILE = 1.1
"""A smaller gain is within the noise of so short a trial."""
DISTILLED = 0.6
"""About the acceptance that the recipes reach."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One drafter. Speed-ups are over plain decoding, by `num_draft`."""

    alpha: float | None
    cost: float
    """A draft step's time over that of a round of plain decoding."""
    predicted: dict[int, float]
    measured: dict[int | str, float]
    potential: float | None
    """The best predicted speed-up if distillation raised alpha. None if it is not likely to."""

    @property
    def speedup(self) -> float:
        """What to expect: the best of several noisy figures would flatter it."""
        return self.measured[AUTO]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The result of `plan`."""

    candidates: dict[str, Candidate]
    prompts: int
    plain: Stats
    device: str

    @property
    def verdict(
        self,
    ) -> tuple[Literal["speculate", "distil first", "do not speculate"], str | None]:
        """What to do, and with which drafter."""
        best = max(self.candidates, key=lambda name: self.candidates[name].speedup)
        pupil = max(self.candidates, key=lambda name: self.candidates[name].potential or 0)
        speedup = self.candidates[best].speedup
        if (self.candidates[pupil].potential or 0) > _WORTHWHILE**2 * max(speedup, 1):
            return "distil first", pupil
        return ("speculate", best) if speedup > _WORTHWHILE else ("do not speculate", None)

    @property
    def advice(self) -> str:
        action, name = self.verdict
        if name is None:
            return (
                "Do not speculate: no drafter gained a tenth. A cheaper one might, and "
                "`specjax distill --layers N --vocab N` makes one."
            )
        chosen = self.candidates[name]
        if action == "speculate":
            return f"Speculate with {name}, and leave num_draft at auto: {chosen.speedup:.2f}x."
        return (
            f"Distil first: {name} is cheap enough, but its acceptance is {chosen.alpha or 0:.2f}. "
            f"At {DISTILLED} it could give {chosen.potential:.1f}x. See `specjax distill`."
        )

    def as_dict(self) -> dict[str, Any]:
        """The document that `specjax plan --json` prints."""
        return {
            "version": FORMAT_VERSION,
            "device": self.device,
            "prompts": self.prompts,
            "new_tokens": self.plain.new_tokens,
            "plain_tokens_per_second": self.plain.tokens_per_second,
            "candidates": {name: asdict(part) for name, part in self.candidates.items()},
            "verdict": self.verdict[0],
            "chosen": self.verdict[1],
            "advice": self.advice,
        }

    def plot(self, path: str | Path) -> None:
        """Writes a PNG of the speed-up by k."""
        with panels(Path(path), 1, 1, width=7) as (axes,):
            self._draw(axes)

    def _draw(self, axes: Any) -> None:
        for name, part in self.candidates.items():
            label = " " + name.replace("$", r"\$")  # neither hidden by a leading _ nor mathematics
            (line,) = axes.plot(*zip(*part.predicted.items(), strict=True), label=label)
            fixed = {k: speedup for k, speedup in part.measured.items() if k != AUTO}
            axes.plot(list(fixed), list(fixed.values()), "o", color=line.get_color())
            axes.axhline(part.speedup, color=line.get_color(), linestyle=":")
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(xlabel="drafts a round (k)", ylabel="speed-up over plain decoding")
        axes.set_title("Lines: predicted. Points: measured. Dotted: measured at auto.", size=10)
        axes.legend()
