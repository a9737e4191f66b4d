"""`specjax.plan`: a short trial of some drafters, to choose among them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, Unpack

import numpy as np

from specjax import theory
from specjax.draft import Drafter, drafter
from specjax.draft.model import ModelDrafter
from specjax.errors import OptionError, PromptError
from specjax.generation import PromptCache, Stats, generate
from specjax.generation.api import checked_job
from specjax.generation.calibration import calibration
from specjax.generation.completion import total
from specjax.generation.request import Prompt
from specjax.generation.settings import AUTO, Settings, is_lossy
from specjax.machine import device_name
from specjax.measure.advice import DISTILLED, Candidate, Plan
from specjax.measure.comparison import check_comparable
from specjax.models import Model
from specjax.policies.costs import Costs
from specjax.sampling.options import MAX_NUM_DRAFT
from specjax.sampling.values import is_whole

NUM_DRAFTS = 1, 2, 4
NEW_TOKENS = 24
SECONDS = 45.0
"""The defaults of a trial are round choices that keep it to a minute or two on a CPU."""


def plan(
    target: Model,
    drafts: Mapping[str, Any],
    prompts: Sequence[Prompt],
    *,
    num_drafts: Sequence[int] = NUM_DRAFTS,
    seconds: float = SECONDS,
    progress: Callable[[str], object] | None = None,
    **options: Unpack[Settings],
) -> Plan:
    """Completes prompts plainly, and with each drafter at each of `num_drafts` and at "auto".

    Beside each timed speed-up it gives a predicted one. That takes the expected tokens in a round,
    (1 - alpha^(k + 1)) / (1 - alpha) (Leviathan et al., https://arxiv.org/abs/2211.17192), over
    this machine's cost of k draft steps and one pass of the target over k + 1 tokens.

    Args:
        target: A model from `load`.
        drafts: A mapping from names of your choice to values of `generate`'s `draft`.
        prompts: A list of prompts like those that you will decode. They are used in order.
        num_drafts: The fixed numbers of drafts a round to time.
        seconds: No prompt is started after this much decoding. Compiling does not count.
        progress: A function that is given a line of text before each prompt.
        **options: Those of `generate`, but for `draft`, `num_draft`, `cache`, `PerPrompt` values
            and lossy verifiers. `max_new_tokens` is 24 by default.

    Returns:
        A `Plan`, with a `Candidate` for each drafter, and advice.

    Raises:
        OptionError: There are no drafts, or an option is unknown, out of range or refused.
        PromptError: There are no prompts, or one cannot be used.
        ModelError: A draft does not suit the target.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> drafts = {"135M": specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")}
        >>> found = specjax.plan(target, drafts, ["Once upon a time"], num_drafts=[4])
        >>> list(found.candidates["135M"].measured)
        [4, 'auto']
    """
    given: Any = {"max_new_tokens": NEW_TOKENS, **options}
    check_trial(num_drafts, seconds)
    _check(target, drafts, prompts, given)
    say, ks = progress or (lambda line: None), sorted(set(map(int, num_drafts)))
    drafters: dict[str, Any] = {name: drafter(choice, target) for name, choice in drafts.items()}
    costs = {name: calibration(target, part, 1) for name, part in drafters.items()}

    plain: list[Stats] = []
    runs: dict[str, dict[Any, list[Stats]]] = {name: defaultdict(list) for name in drafts}
    spent = 0.0
    while spent < seconds and len(plain) < len(prompts):
        say(f"Decoding prompt {len(plain) + 1} in each way.")
        prompt, start = prompts[len(plain)], perf_counter()
        plain.append(generate(target, prompt, **given).stats)
        spent -= plain[-1].compile_seconds
        for name, part in drafters.items():
            shared = given | {"draft": part, "cache": PromptCache()}  # the prompt is read once
            for k in (*ks, AUTO):
                runs[name][k].append(generate(target, prompt, **shared | {"num_draft": k}).stats)
                spent -= runs[name][k][-1].compile_seconds
        spent += perf_counter() - start

    base = total(plain)
    candidates = {n: _candidate(drafters[n], costs[n], runs[n], base) for n in drafts}
    return Plan(candidates=candidates, prompts=len(plain), plain=base, device=device_name())


def _candidate(
    part: Drafter, costs: Costs, runs: Mapping[Any, Sequence[Stats]], plain: Stats
) -> Candidate:
    """Acceptance comes from the runs at fixed k, since "auto" verifies only the likelier drafts."""
    totals = {k: total(stats) for k, stats in runs.items()}
    fixed, least = total(s for k, s in totals.items() if k != AUTO), next(iter(totals))
    share = totals[least].drafted / (least * totals[least].rounds)
    context = plain.prompt_tokens / len(runs[AUTO])
    step, *passes = (np.interp(context, costs.contexts, x) for x in (costs.draft, *costs.verify))

    def predicted(alpha: float, k: int) -> float:
        """The speed-up at k drafts. Only `share` of the rounds draft, as lookup needs a match."""
        tokens = 1 + share * (theory.expected_tokens(alpha, k) - 1)
        return float(tokens / (1 + share * ((k * step + passes[k]) / passes[0] - 1)))

    alpha, ks = min(fixed.alpha or 0, 1), range(1, len(passes))
    trainable = isinstance(getattr(part, "other", part), ModelDrafter) and alpha < DISTILLED
    return Candidate(
        alpha=fixed.alpha,
        cost=float(step / passes[0]),
        predicted={k: predicted(alpha, k) for k in ks},
        measured={k: s.tokens_per_second / plain.tokens_per_second for k, s in totals.items()},
        potential=max(predicted(DISTILLED, k) for k in ks) if trainable else None,
    )


def check_trial(num_drafts: Sequence[int], seconds: float) -> None:
    """Refuses bad limits for a trial. It needs no model, so a command can call it first."""
    listed = isinstance(num_drafts, list | tuple | range) and len(num_drafts) > 0
    if not listed or not all(is_whole(k) and 1 <= k <= MAX_NUM_DRAFT for k in num_drafts):
        raise OptionError(
            f"The numbers of drafts to try must be from 1 to {MAX_NUM_DRAFT}, not {num_drafts!r}."
        )
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise OptionError(f"seconds must be above 0, not {seconds!r}.")


def check_exact(options: Mapping[str, Any]) -> None:
    if is_lossy(options):
        raise OptionError("plan advises on exact decoding. sweep prices the lossy verifiers.")


def _check(
    target: Model, drafts: Mapping[str, Any], prompts: Sequence[Prompt], options: dict[str, Any]
) -> None:
    if not isinstance(drafts, Mapping) or not drafts or any(d is None for d in drafts.values()):
        raise OptionError(f"plan takes a dict from names to drafts, not {drafts!r:.80}.")
    if taken := options.keys() & {"draft", "num_draft"}:
        raise OptionError(f"plan tries several values of {min(taken)}. Give {min(taken)}s.")
    check_comparable("plan", options)
    check_exact(options)
    if not isinstance(prompts, list | tuple) or not prompts:
        raise PromptError(f"plan takes a list of prompts, not {prompts!r:.80}.")
    checked_job(target, prompts, 1, options)
