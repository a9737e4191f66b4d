"""`specjax.plan`: a short trial of some drafters, and advice on which to use."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, Unpack, cast

import jax
import numpy as np

from specjax import theory
from specjax.draft import Drafter, drafter
from specjax.draft.choice import Choice
from specjax.draft.lookup import WithLookup
from specjax.draft.model import ModelDrafter
from specjax.errors import OptionError
from specjax.figures import panels
from specjax.generation import Completion, PromptCache, Stats, generate
from specjax.generation.api import checked_job
from specjax.generation.calibration import calibration
from specjax.generation.completion import total
from specjax.generation.policies import AUTO
from specjax.generation.request import Prompt
from specjax.generation.settings import Settings, is_lossy
from specjax.machine import device_name
from specjax.measure.comparison import check_comparable
from specjax.models import Model, as_target
from specjax.models.respelt import shared_tokens
from specjax.policies.costs import Costs, steps_for
from specjax.sampling.options import MAX_NUM_DRAFT
from specjax.sampling.values import is_whole

FORMAT_VERSION = 1

Action = Literal["speculate", "distil first", "do not speculate"]

_MIN_GAIN = 1.1
"""A smaller speed-up is within the noise of so short a trial."""
_DISTILLED = 0.6
"""About the acceptance that the distillation recipes reach."""

Runs = dict[int | str, list[Stats]]
"""A drafter's completions, by their `num_draft`."""

NUM_DRAFTS, NEW_TOKENS, SECONDS = (1, 2, 4), 24, 45.0
"""The defaults of a trial keep it to a minute or two on a CPU."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """What `specjax.plan` found for one drafter. Speed-ups are over plain decoding.

    Attributes:
        alpha: The acceptance, which is the mean of sum(min(p, q)), at the fixed values of
            `num_draft`. None if the drafter proposed nothing.
        cost: The time of one draft step over that of one round of plain decoding. A block drafter
            takes one step for all its drafts.
        predicted: The speed-up that alpha and the costs predict, for each `num_draft`.
        measured: The speed-up that was timed, for each `num_draft` tried and for "auto".
        potential: The best predicted speed-up if distillation raised alpha to 0.6. None if alpha
            is that high already, or if the drafter is not a draft model.
        shared_vocabulary: For a draft with another tokenizer, the share of the target's tokens that
            it has too. It can draft no others. None for any other drafter.
        shared_text: The same share of the tokens that the target wrote in the trial.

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
    shared_vocabulary: float | None = None
    shared_text: float | None = None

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
        >>> drafts = {"135M": specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")}
        >>> found = specjax.plan(target, drafts, ["Hello"], num_drafts=[4])
        >>> action, name = found.verdict
        >>> found.advice.lower().startswith(action)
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
            f"At {_DISTILLED} it could give {chosen.potential:.1f}x. See `specjax distill`."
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
                # Matplotlib hides a label that starts with _.
                label = f" {name}"
                (line,) = axes.plot(*zip(*part.predicted.items(), strict=True), label=label)
                fixed = {k: speedup for k, speedup in part.measured.items() if k != AUTO}
                axes.plot(list(fixed), list(fixed.values()), "o", color=line.get_color())
                axes.axhline(part.speedup, color=line.get_color(), linestyle=":")
            axes.axhline(1, color="grey", linewidth=0.8)
            axes.set(xlabel="drafts a round (k)", ylabel="speed-up over plain decoding")
            axes.set_title("Lines: predicted. Points: measured. Dotted: measured at auto.", size=10)
            axes.legend()


def plan(
    target: Model,
    drafts: Mapping[str, Choice],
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
    this machine's cost of k drafts and one pass of the target over k + 1 tokens.

    Args:
        target: A model from `load`.
        drafts: A mapping from names of your choice to values of `generate`'s `draft`.
        prompts: A list of prompts like those that you will decode. They are used in order.
        num_drafts: The fixed numbers of drafts a round to time.
        seconds: No prompt is started after this much decoding. Compiling does not count.
        progress: A function that is given a line of text before each prompt.
        **options: Those of `generate`, but for `draft`, `num_draft`, `cache`, `PerPrompt` values
            and lossy verifiers. `max_new_tokens` is 24 by default. `tree` applies to "auto" alone.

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
    given: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, **options}
    check_trial(num_drafts, seconds, given)
    if not isinstance(drafts, Mapping) or not drafts or any(d is None for d in drafts.values()):
        raise OptionError(f"plan takes a dict from names to drafts, not {drafts!r:.80}.")
    check_comparable("plan", prompts, given)
    checked_job(target, prompts, 1, given)
    drafters = {name: cast(Drafter, drafter(choice, target)) for name, choice in drafts.items()}
    ks: list[int | str] = [*sorted(set(map(int, num_drafts))), AUTO]
    say, placement = progress or (lambda line: None), as_target(target).placement
    costs = {name: calibration(target, placement.put(part), 1) for name, part in drafters.items()}

    plain: list[Completion] = []
    runs: dict[str, Runs] = {name: defaultdict(list) for name in drafts}
    spent = 0.0
    while spent < seconds and len(plain) < len(prompts):
        say(f"Decoding prompt {len(plain) + 1} in each way.")
        prompt, start = prompts[len(plain)], perf_counter()
        plain.append(generate(target, prompt, **given))
        spent -= plain[-1].stats.compile_seconds
        for name, part in drafters.items():
            # The runs share a cache, so the prompt is read once.
            shared: dict[str, Any] = given | {"draft": part, "cache": PromptCache()}
            for k in ks:
                own = shared if k == AUTO else shared | {"tree": None}
                runs[name][k].append(generate(target, prompt, num_draft=k, **own).stats)
                spent -= runs[name][k][-1].compile_seconds
        spent += perf_counter() - start

    base, device = total(out.stats for out in plain), device_name(placement.device)
    text = [token for out in plain for token in out.tokens]
    candidates = {n: _candidate(drafters[n], costs[n], runs[n], base, text) for n in drafts}
    return Plan(candidates=candidates, prompts=len(plain), plain=base, device=device)


def _candidate(part: Drafter, costs: Costs, runs: Runs, plain: Stats, text: list[int]) -> Candidate:
    """Acceptance comes from the runs at fixed k, since "auto" verifies only the likelier drafts."""
    totals = {k: total(stats) for k, stats in runs.items()}
    fixed = total(stats for k, stats in totals.items() if k != AUTO)
    least = min(k for k in totals if isinstance(k, int))
    share = totals[least].drafted / (least * totals[least].rounds)
    context = plain.prompt_tokens / len(runs[AUTO])
    step, *passes = (np.interp(context, costs.contexts, x) for x in (costs.draft, *costs.verify))

    def predicted(alpha: float, k: int) -> float:
        """The speed-up at k drafts. Only `share` of the rounds draft, as lookup needs a match."""
        tokens = 1 + share * (theory.expected_tokens(alpha, k) - 1)
        drafting = steps_for(costs.later, k) * step
        return float(tokens / (1 + share * ((drafting + passes[k]) / passes[0] - 1)))

    alpha, ks = min(fixed.alpha or 0, 1), range(1, len(passes))
    model = part.other if isinstance(part, WithLookup) else part
    trainable = isinstance(model, ModelDrafter) and alpha < _DISTILLED
    shared = jax.device_get(shared_tokens(part))
    return Candidate(
        alpha=fixed.alpha,
        cost=float(step / passes[0]),
        predicted={k: predicted(alpha, k) for k in ks},
        measured={k: s.tokens_per_second / plain.tokens_per_second for k, s in totals.items()},
        potential=max(predicted(_DISTILLED, k) for k in ks) if trainable else None,
        shared_vocabulary=None if shared is None else float(shared.mean()),
        shared_text=None if shared is None else float(shared[text].mean()),
    )


def check_trial(num_drafts: Sequence[int], seconds: float, options: Mapping[str, Any] = {}) -> None:
    """Refuses bad settings for a trial. It needs no model, so a command can call it first."""
    listed = isinstance(num_drafts, list | tuple | range) and len(num_drafts) > 0
    if not listed or not all(is_whole(k) and 1 <= k <= MAX_NUM_DRAFT for k in num_drafts):
        raise OptionError(
            f"The numbers of drafts to try must be from 1 to {MAX_NUM_DRAFT}, not {num_drafts!r}."
        )
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise OptionError(f"seconds must be above 0, not {seconds!r}.")
    if taken := options.keys() & {"draft", "num_draft"}:
        raise OptionError(f"plan tries several values of {min(taken)}. Give {min(taken)}s.")
    if is_lossy(options):
        raise OptionError("plan advises on exact decoding. sweep prices the lossy verifiers.")
