"""What an audit found."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from specjax.figures import panels
from specjax.measure.auditing.claims import Sampler
from specjax.measure.auditing.findings import Part, Verdict
from specjax.measure.auditing.ladder import NOISE
from specjax.measure.auditing.validity import Validity

FORMAT_VERSION = 1

LIMITS = (
    "A deviation is not proof of intent: a default, a hidden system prompt or a bug gives the "
    "same. A pass does not rule out a smaller change, such as 8-bit weights, and says nothing of "
    "other requests."
)
_PLOTTED = 6


@dataclass(frozen=True, kw_only=True)
class Audit:
    """The result of `audit`."""

    parts: list[Part]
    level: float
    """The most that the chance of a false alarm can be."""
    remarks: list[str]
    validity: dict[str, Validity] = field(default_factory=dict)
    """Of "responses" that had a schema and of "tool_calls". The verdict is of the other records."""

    @property
    def verdict(self) -> Verdict:
        """The worst of the parts'. Sampled parts that are too small may pass together."""
        found = {part.verdict for part in self.parts}
        if "inconsistent" in found:
            return "inconsistent"
        if any(part.claimed is None for part in self.parts):
            found = {p.verdict for p in self.parts if not (p.claimed or {}).get("temperature")}
        return "consistent" if found == {"consistent"} else "inconclusive"

    @property
    def cause(self) -> str:
        """In plain words. Empty if it is consistent."""
        causes = (part.cause for part in self.parts if part.verdict == self.verdict)
        return next(causes, "No completion has a token of free text to judge.")

    def as_dict(self) -> dict[str, Any]:
        """The document that `specjax audit --json` prints."""
        head = {"version": FORMAT_VERSION, "verdict": self.verdict, "cause": self.cause}
        tokens = sum(part.tokens for part in self.parts if part.claimed)
        return head | {"tokens": tokens} | asdict(self) | {"limits": LIMITS}

    def plot(self, path: str | Path) -> None:
        """Writes a PNG: for the largest parts, where their tokens lie in the reference's view."""
        shown = sorted(self.parts, key=lambda part: -part.tokens)[:_PLOTTED]
        with panels(Path(path), max(len(shown), 1), 1, width=7) as every:
            for axes, part in zip(every, shown, strict=False):
                (_draw_bands if part.bands else _draw_margins)(axes, part)
                axes.set_title(f"{title(part)}: {part.verdict}", size=10)


def title(part: Part) -> str:
    claimed: Any = part.claimed
    return f"Claimed {Sampler(**claimed)}" if claimed else "All the sampled completions"


def _draw_bands(axes: Any, part: Part) -> None:
    names, seen, due, spread = zip(*(band.values() for band in part.bands), strict=True)
    heights, errors = np.array([seen, spread]) / np.maximum(due, 1e-9)
    axes.bar(names, heights, yerr=2 * errors, capsize=3)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.tick_params(axis="x", labelsize=8)
    axes.set(
        xlabel="the reference's probability on likelier tokens",
        ylabel="tokens seen over expected (± 2 s.d.)",
    )


def _draw_margins(axes: Any, part: Part) -> None:
    axes.hist(np.minimum(part.margins, 10), bins=50, range=(0, 10))
    axes.axvline(NOISE, color="grey", linewidth=0.8)
    axes.set(xlabel="logits below the argmax (line: what rounding explains)", ylabel="tokens")
