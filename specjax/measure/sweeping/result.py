"""What a sweep found, as JSON, tables and plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specjax.files import to_json, write_text
from specjax.measure.estimates import Estimate
from specjax.measure.sweeping import plots
from specjax.measure.sweeping.rows import Row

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


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The result of `sweep`. A figure has a `value` and a standard `error`, or is None."""

    verifiers: list[Row]
    temperatures: list[Row]
    prompts: int
    options: dict[str, Any]
    target: str
    draft: str
    device: str

    def as_dict(self) -> dict[str, Any]:
        """The document that `specjax sweep --json` prints."""
        return {"version": FORMAT_VERSION, **_plain(vars(self))}

    def tables(self) -> str:
        """In Markdown."""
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
        """Writes sweep.json, tables.md, and verifiers.png or temperatures.png or both."""
        folder = Path(folder)
        write_text(folder / "sweep.json", to_json(self.as_dict(), indent=2) + "\n")
        write_text(folder / "tables.md", self.tables())
        if self.verifiers:
            plots.verifiers(folder / "verifiers.png", self.verifiers)
        if self.temperatures:
            plots.temperatures(folder / "temperatures.png", self.temperatures)


def _plain(value: Any) -> Any:
    if isinstance(value, Estimate):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _table(rows: Sequence[Row], columns: dict[str, tuple[str, str]]) -> list[str]:
    def column(key: str, heading: str, spec: str) -> list[str]:
        cells = [heading, *("-" if row[key] is None else format(row[key], spec) for row in rows)]
        width = max(map(len, cells))
        return [cell.ljust(width) for cell in [heading, "-" * width, *cells[1:]]]

    shown = [column(k, *how) for k, how in columns.items() if any(r[k] is not None for r in rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in zip(*shown, strict=True)]
    return ["\n".join(lines)] if lines else []
