"""The result of `specjax.sweep`, as JSON, tables and plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specjax.files import to_json, write_text
from specjax.measure.estimates import Estimate
from specjax.measure.sweeping import plots
from specjax.measure.sweeping.metrics import Metrics

FORMAT_VERSION = 1

_VERIFIERS = {
    "tokens_per_second": ("Tokens/s", ".1f"),
    "speed_over_exact": ("Over exact", ".2f"),
    "tokens_per_round": ("Tokens a round", ".2f"),
    "distance_per_token": ("Distance", ".3f"),
    "log_loss": ("Log-loss", ".2f"),
    "repetition": ("Repetition", ".2f"),
    "accuracy": ("Accuracy", ".2f"),
}
_TEMPERATURES = {
    "temperature": ("Temperature", "g"),
    "top_k": ("top_k", "d"),
    "acceptance": ("Acceptance", ".2f"),
    "overlap": ("1 - D_LK", ".2f"),
    "tokens_per_round": ("Tokens a round", ".2f"),
    "tokens_per_second": ("Tokens/s", ".1f"),
}
"""Each table's columns: the key of a metric, its heading and its format."""


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The result of `specjax.sweep`.

    Each line of a table is a dict. A measured entry has a `value` and a standard `error`, or is
    None if there was nothing to measure. docs/lossy.md defines the metrics.

    Attributes:
        verifiers: A line for plain decoding, exact speculation and each verifier, with `name`,
            `lossy`, `tokens_per_second`, `tokens_per_round`, `speed_over_exact`,
            `distance_per_token`, `log_loss`, `log_loss_by_position`, `repetition` and `accuracy`.
        temperatures: A line for each `temperature` and `top_k`, with `acceptance`, `overlap`,
            `tokens_per_second` and `tokens_per_round`.
        prompts: The number of prompts.
        options: The options of `generate` that all the lines start from.
        target: The target's name.
        draft: The draft's name.
        device: The name of each device that was timed.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> draft = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> found = specjax.sweep(
        ...     target, ["Hi"], draft=draft, verifiers=[], temperatures=[1.0], max_new_tokens=8
        ... )
        >>> [(line["temperature"], line["top_k"]) for line in found.temperatures]
        [(1.0, None), (1.0, 10)]
        >>> "Acceptance" in found.tables()
        True
    """

    verifiers: list[Metrics]
    temperatures: list[Metrics]
    prompts: int
    options: dict[str, Any]
    target: str
    draft: str
    device: str

    def as_dict(self) -> dict[str, Any]:
        """The document that `specjax sweep --json` prints."""
        return {"version": FORMAT_VERSION, **_as_json(vars(self))}

    def tables(self) -> str:
        """Both tables in Markdown, under a heading that names the models and the device."""
        named = [r | {"name": r["name"] + " (lossy)" * r["lossy"]} for r in self.verifiers]
        heading = (
            f"{self.target}, drafted by {self.draft}, on {self.device}.\n"
            f"{self.prompts} prompts, k = {self.options['num_draft']}; ± one standard error."
        )
        first = f"At temperature {self.options['temperature']:g}"
        tables = _table(named, {"name": (first, "")} | _VERIFIERS)
        tables += _table(self.temperatures, _TEMPERATURES)
        return "\n\n".join([heading, *tables]) + "\n"

    def save(self, folder: str | Path) -> None:
        """Writes sweep.json, tables.md, and a plot of each table: verifiers.png, temperatures.png.

        Args:
            folder: Where to write them. It is made if need be, and files of those names in it
                are replaced.
        """
        folder = Path(folder)
        write_text(folder / "sweep.json", to_json(self.as_dict(), indent=2) + "\n")
        write_text(folder / "tables.md", self.tables())
        if self.verifiers:
            plots.verifiers(folder / "verifiers.png", self.verifiers)
        if self.temperatures:
            plots.temperatures(folder / "temperatures.png", self.temperatures)


def _as_json(value: Any) -> Any:
    if isinstance(value, Estimate):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    return list(map(_as_json, value)) if isinstance(value, list) else value


def _table(lines: Sequence[Metrics], columns: dict[str, tuple[str, str]]) -> list[str]:
    """A list of one Markdown table without its empty columns, or of none if it has no lines."""

    def column(key: str, heading: str, spec: str) -> list[str]:
        cells = [heading, *("-" if x[key] is None else format(x[key], spec) for x in lines)]
        width = max(map(len, cells))
        return [cell.ljust(width) for cell in [heading, "-" * width, *cells[1:]]]

    shown = [column(k, *how) for k, how in columns.items() if any(x[k] is not None for x in lines)]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*shown, strict=True))
    return [text] if text else []
