"""`specjax.sweep`: from prompts to tables."""

from collections.abc import Sequence
from typing import Any, Unpack

from specjax.errors import OptionError
from specjax.generation.api import checked_job
from specjax.generation.request import Prompt
from specjax.generation.settings import Settings
from specjax.measure.sweeping.metrics import Records, temperature_metrics, verifier_metrics
from specjax.measure.sweeping.result import Sweep
from specjax.measure.sweeping.trial import CONTROL, Trial
from specjax.models import Model

CURVE_TOP_K = 10
"""A round choice, small enough to cut off the tail that a high temperature raises."""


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
            `json_schema`, `regex` and `PerPrompt` values are refused.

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
    return summarise(trial, records, texts, _name(target), _name(draft))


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


def _name(part: Any) -> str:
    """The name of a model or a drafter. A drafter that is a NamedTuple is not a list of them."""
    if type(part) in (list, tuple):
        return "+".join(map(_name, part))
    return part if isinstance(part, str) else getattr(part, "name", type(part).__name__)
