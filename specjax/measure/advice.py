"""The result of `specjax.plan`, and the advice that follows from it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from specjax.figures import panels
from specjax.generation import Stats
from specjax.generation.settings import AUTO

FORMAT_VERSION = 1

Action = Literal["speculate", "distil first", "do not speculate"]

_MIN_GAIN = 1.1
"""A smaller speed-up is within the noise of so short a trial."""
DISTILLED = 0.6
"""About the acceptance that the distillation recipes reach."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """What `specjax.plan` found for one drafter. Speed-ups are over plain decoding.

    Attributes:
        alpha: The acceptance, which is the mean of sum(min(p, q)), at the fixed values of
            `num_draft`. None if the drafter proposed nothing.
        cost: The time of one draft step over that of one round of plain decoding.
        predicted: The speed-up that alpha and the costs predict, for each `num_draft`.
        measured: The speed-up that was timed, for each `num_draft` tried and for "auto".
        potential: The best predicted speed-up if distillation raised alpha to 0.6. None if alpha
            is that high already, or if the drafter is not a draft model.

    Examples:
        >>> import specjax
        >>> measured = {2: 1.5, "auto": 1.4}
        >>> specjax.measure.Candidate(
        ...     alpha=0.7, cost=0.1, predicted={2: 1.8}, measured=measured, potential=None
        ... ).speedup
        1.4
    """

    alpha: float | None
    cost: float
    predicted: dict[int, float]
    measured: dict[int | str, float]
    potential: float | None

    @property
    def speedup(self) -> float:
        """The speed-up to expect: that at "auto". The best of several noisy ones would flatter."""
        return self.measured[AUTO]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The result of `specjax.plan`.

    Attributes:
        candidates: A `Candidate` for each drafter, under the name that it was given.
        prompts: The number of prompts that there was time for.
        plain: The summed `Stats` of plain decoding.
        device: The name of the processor or accelerator.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> found = specjax.plan(target, {"copy": "lookup"}, ["Hello"], num_drafts=[4])
        >>> found.verdict in [("speculate", "copy"), ("do not speculate", None)]
        True
        >>> found.plot("plan.png")
    """

    candidates: dict[str, Candidate]
    prompts: int
    plain: Stats
    device: str

    @property
    def verdict(self) -> tuple[Action, str | None]:
        """What to do, and the name of the drafter to do it with.

        The action is "speculate", "distil first", or "do not speculate", which names no drafter.
        Distilling must promise to clear the noise twice over, since its gain is only predicted.
        """
        best = max(self.candidates, key=lambda name: self.candidates[name].speedup)
        trainable = max(self.candidates, key=lambda name: self.candidates[name].potential or 0)
        speedup = self.candidates[best].speedup
        if (self.candidates[trainable].potential or 0) > _MIN_GAIN**2 * max(speedup, 1):
            return "distil first", trainable
        return ("speculate", best) if speedup > _MIN_GAIN else ("do not speculate", None)

    @property
    def advice(self) -> str:
        """The verdict in a sentence or two, with the next step."""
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
        """Plots each drafter's predicted and measured speed-up against the number of drafts.

        Args:
            path: The PNG file to write.
        """
        with panels(Path(path), 1, 1, width=7) as (axes,):
            for name, part in self.candidates.items():
                # Matplotlib hides a label that starts with _, and reads $ as mathematics.
                label = " " + name.replace("$", r"\$")
                (line,) = axes.plot(*zip(*part.predicted.items(), strict=True), label=label)
                fixed = {k: speedup for k, speedup in part.measured.items() if k != AUTO}
                axes.plot(list(fixed), list(fixed.values()), "o", color=line.get_color())
                axes.axhline(part.speedup, color=line.get_color(), linestyle=":")
            axes.axhline(1, color="grey", linewidth=0.8)
            axes.set(xlabel="drafts a round (k)", ylabel="speed-up over plain decoding")
            axes.set_title("Lines: predicted. Points: measured. Dotted: measured at auto.", size=10)
            axes.legend()
