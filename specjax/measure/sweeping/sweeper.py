"""The sweep, from prompts to tables."""

from collections.abc import Sequence
from typing import Any, Unpack

from specjax.errors import OptionError
from specjax.generation.api import checked_job
from specjax.generation.request import Prompt
from specjax.generation.settings import Settings
from specjax.measure.sweeping.result import Sweep
from specjax.measure.sweeping.rows import Runs, rows
from specjax.measure.sweeping.trial import Trial
from specjax.models import Model

CURVE_TOP_K = 10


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
    """Completes each prompt under each verifier, and exactly at each temperature.

    Args:
        target: A model from `load`.
        prompts: A list.
        answers: A right answer for each prompt, or None for one that has none.
        verifiers: Names, to set beside plain and exact decoding. `[]` leaves that table out.
        temperatures: Those to measure acceptance at. `[]` leaves that table out.
        curve_top_k: Each is tried without top-k, and with this one.
        quick: Fewer of each, on three prompts, to 24 tokens.
        **options: Those of `generate`, with a `draft`. By default the verifiers are compared at
            temperature 1, with 4 drafts a round, to 96 tokens.
    """
    given = {name: value for name, value in options.items() if name != "draft"}
    trial = Trial.of(prompts, verifiers, temperatures, curve_top_k, quick, given)
    if (draft := options.get("draft")) is None:
        raise OptionError("sweep needs a draft.")
    if answers is not None and (isinstance(answers, str) or len(answers) != len(prompts)):
        raise OptionError(f"answers must have one entry for each of the {len(prompts)} prompts.")
    checked_job(target, trial.prompts, 1, trial.options | {"draft": draft})
    records = [record for _, record in trial.run(target, draft)]
    marks = [None if answer is None else str(answer) for answer in answers or ()]
    return summarise(trial, records, marks, _name(target), _name(draft))


def summarise(
    trial: Trial, records: Runs, answers: Sequence[str | None], target: str, draft: str
) -> Sweep:
    over_verifiers, over_temperatures = rows(trial, records, answers)
    return Sweep(
        verifiers=over_verifiers,
        temperatures=over_temperatures,
        prompts=len(trial.prompts),
        options=trial.options,
        target=target,
        draft=draft,
        device=" and ".join(dict.fromkeys(record["device"] for record in records)),
    )


def _name(part: Any) -> str:
    if type(part) in (list, tuple):
        return "+".join(map(_name, part))
    return part if isinstance(part, str) else getattr(part, "name", type(part).__name__)
