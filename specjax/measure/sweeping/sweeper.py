"""`specjax.sweep`: from prompts to tables, JSON and plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from specjax.draft.choice import Choice
from specjax.errors import OptionError
from specjax.files import to_json, write_text
from specjax.generation.api import checked_job
from specjax.generation.request import Prompt
from specjax.generation.settings import Settings
from specjax.measure.estimates import Estimate
from specjax.measure.sweeping import plots
from specjax.measure.sweeping.metrics import Metrics, Records, temperature_metrics, verifier_metrics
from specjax.measure.sweeping.trial import CONTROL, Trial
from specjax.models import Model, as_target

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

CURVE_TOP_K = 10
"""Small enough to cut off the tail that a high temperature raises."""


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


def sweep(
    target: Model,
    prompts: Sequence[Prompt],
    *,
    answers: Sequence[str | None] | None = None,
    verifiers: Sequence[str] | None = None,
    temperatures: Sequence[float] | None = None,
    curve_top_k: int = CURVE_TOP_K,
    quick: bool = False,
    **options: Unpack[Settings],
) -> Sweep:
    """Measures what lossy verifiers gain and cost, and how acceptance depends on temperature.

    It completes each prompt under each verifier, and then with exact rejection sampling at each
    temperature. There the measured acceptance is set beside 1 - D_LK = sum(min(p, q)), which it
    should equal by Theorem 3.5 of Leviathan et al. (https://arxiv.org/abs/2211.17192).

    Args:
        target: A model from `load`.
        prompts: A list of prompts.
        answers: A right answer for each prompt, or None for a prompt that has none. With these,
            the table of verifiers also gives an accuracy.
        verifiers: The names of verifiers to compare with plain and exact decoding. By default,
            nine lossy ones. `[]` leaves that table out.
        temperatures: The temperatures to measure acceptance at. By default, five from 0 to 2.
            `[]` leaves that table out.
        curve_top_k: Each temperature is tried without top-k, and with this top-k.
        quick: Use fewer verifiers and temperatures by default, three prompts and 24 tokens.
        **options: Those of `generate`, with a `draft`. By default the verifiers are compared at
            temperature 1, with 4 drafts a round and 96 new tokens. `verifier`, `cache`,
            `json_schema`, `regex`, `constraint` and `PerPrompt` values are refused, and
            `num_draft` must be a number.

    Returns:
        A `Sweep`, which holds both tables and can save them with their plots.

    Raises:
        OptionError: There is no draft, or an option is unknown, out of range or refused.
        PromptError: There are no prompts, or one cannot be used.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> draft = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> found = specjax.sweep(
        ...     target, ["Hi"], draft=draft, verifiers=["gap:2"], temperatures=[], max_new_tokens=8
        ... )
        >>> [(line["name"], line["lossy"]) for line in found.verifiers]
        [('plain', False), ('block', False), ('gap:2', True)]
    """
    given = {name: value for name, value in options.items() if name != "draft"}
    trial = Trial.of(prompts, verifiers, temperatures, curve_top_k, quick, given)
    if (draft := options.get("draft")) is None:
        raise OptionError("sweep needs a draft.")
    if answers is not None and (isinstance(answers, str) or len(answers) != len(prompts)):
        raise OptionError(f"answers must have one entry for each of the {len(prompts)} prompts.")
    checked_job(target, trial.prompts, 1, trial.options | {"draft": draft})
    records = [record for _, record in trial.complete(target, draft)]
    texts = [None if answer is None else str(answer) for answer in answers or ()]
    return summarise(trial, records, texts, as_target(target).name, _name(draft))


def summarise(
    trial: Trial, records: Records, answers: Sequence[str | None], target: str, draft: str
) -> Sweep:
    """Makes the tables from records that are in the order of the trial's runs."""
    own = {v.name: records[i :: len(trial.variants)] for i, v in enumerate(trial.variants)}
    names = [variant.name for variant in trial.variants if variant.table == "verifiers"]
    curve = [variant for variant in trial.variants if variant.table == "temperatures"]
    budget = trial.options["max_new_tokens"]
    return Sweep(
        verifiers=[verifier_metrics(n, own[n], own[CONTROL], answers, budget) for n in names],
        temperatures=[temperature_metrics(variant, own[variant.name]) for variant in curve],
        prompts=len(trial.prompts),
        options=trial.options,
        target=target,
        draft=draft,
        device=" and ".join(dict.fromkeys(record["device"] for record in records)),
    )


def _name(draft: Choice) -> str:
    """The name of any value of `generate`'s `draft`. A NamedTuple is one drafter, not a list."""
    if isinstance(draft, list | tuple) and type(draft) in (list, tuple):
        return "+".join(map(_name, draft))
    return draft if isinstance(draft, str) else getattr(draft, "name", type(draft).__name__)


def _as_json(value: Any) -> Any:
    """The same value, with each `Estimate` in it as a dict."""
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
