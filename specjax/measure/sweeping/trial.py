"""The completions that a sweep makes: each prompt under each variant of the options."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax import verify
from specjax.draft.choice import Choice
from specjax.errors import OptionError
from specjax.generation import PromptCache, constraints, generate
from specjax.generation.records import as_record
from specjax.generation.request import Prompt, prepare
from specjax.machine import device_name
from specjax.measure.comparison import check_comparable
from specjax.measure.teacher_forcing import teacher_forced
from specjax.models import Model, as_target
from specjax.sampling import Options, distribution
from specjax.sampling.values import check_whole
from specjax.verify.lossy import TopK

CONTROL = "block"
"""The exact verifier that the others' speed is compared with."""

_VERIFIERS = (
    *("top-k:2", "top-k:3", "top-k:10", "lenience:0.7", "lenience:0.3", "lenience:0.1"),
    *("gap:0.6", "gap:2", "typical:0.09"),
)
_TEMPERATURES, _NEW_TOKENS = (0.0, 0.5, 1.0, 1.5, 2.0), 96
"""The full sweep tries each lossy rule from strict to lax, and temperatures from greedy to flat."""
_QUICK_VERIFIERS = "top-k:3", "lenience:0.3", "gap:0.6", "typical:0.09"
_QUICK_TEMPERATURES, _QUICK_NEW_TOKENS, _QUICK_PROMPTS = (0.0, 1.0, 2.0), 24, 3
"""The quick sweep tries each rule once, and is sized to take a minute or two on a CPU."""


class Variant(NamedTuple):
    """The settings behind one line of a sweep's tables."""

    name: str
    table: Literal["verifiers", "temperatures"]
    drafts: bool
    """Whether the draft is used."""
    options: dict[str, Any]
    """The options that differ from the trial's."""


@dataclass(frozen=True)
class Trial:
    """The variants take turns on each prompt, with one seed, so drift and luck affect all alike."""

    prompts: Sequence[Prompt]
    variants: list[Variant]
    options: dict[str, Any]

    @classmethod
    def of(
        cls,
        prompts: Sequence[Prompt],
        verifiers: Sequence[str] | None,
        temperatures: Sequence[float] | None,
        curve_top_k: int,
        quick: bool,
        options: Mapping[str, Any],
    ) -> "Trial":
        """Checks the arguments of `sweep`, and fills in its defaults. It needs no model."""
        if verifiers is None:
            verifiers = _QUICK_VERIFIERS if quick else _VERIFIERS
        if temperatures is None:
            temperatures = _QUICK_TEMPERATURES if quick else _TEMPERATURES
        given = {"temperature": 1.0, "num_draft": 4, "seed": 0}
        given |= {"max_new_tokens": _QUICK_NEW_TOKENS if quick else _NEW_TOKENS, **options}
        _check(prompts, verifiers, temperatures, curve_top_k, given)
        variants = [*_over_verifiers(verifiers), *_over_temperatures(temperatures, curve_top_k)]
        return cls(prompts[: _QUICK_PROMPTS if quick else None], variants, given)

    def runs(self) -> Iterator[tuple[Prompt, Variant]]:
        """Each completion's prompt and variant, with all of the variant's options filled in."""
        shared = {"verifier": CONTROL, "top_k": None} | self.options
        for seed, prompt in enumerate(self.prompts, self.options["seed"]):
            for variant in self.variants:
                yield prompt, variant._replace(options=shared | variant.options | {"seed": seed})

    def complete(
        self, target: Model, draft: Choice, skip: Container[int] = ()
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields the index and the record of each run that is not in `skip`."""
        model = as_target(target)
        device = device_name(model.placement.device)
        # A prompt is read once with the draft, and once without it.
        plain, drafted = {"cache": PromptCache()}, {"cache": PromptCache(), "draft": draft}
        for index, (prompt, variant) in enumerate(self.runs()):
            if index in skip:
                continue
            options: dict[str, Any] = variant.options | (drafted if variant.drafts else plain)
            out = generate(target, prompt, **options)
            distance = out.stats.distance
            if not variant.drafts and options["top_k"] != self.options.get("top_k"):
                # Plain top-k is exact for itself, so its distance is from p without that filter.
                (request,) = prepare(target, [prompt], self.options)
                cut = replace(request.options, top_k=options["top_k"]).checked()
                tokens, pair = np.array(out.tokens), (request.options, cut)
                distance = float(teacher_forced(model, request, tokens, _distances, pair).sum())
            yield index, as_record(out) | {"distance": distance, "device": device}


def _distances(logits: Array, tokens: Array, pair: tuple[Options, Options]) -> Array:
    """The total variation at each position between the distributions under two sets of options."""
    one, other = (distribution(logits[None], options.for_rows(1))[0] for options in pair)
    return jnp.abs(one - other).sum(-1) / 2


def _over_verifiers(names: Sequence[str]) -> Iterator[Variant]:
    """Plain and exact decoding, and each verifier. Plain top-k is set beside a top-k verifier."""
    if not names:
        return
    yield Variant("plain", "verifiers", False, {})
    for name in dict.fromkeys([CONTROL, *names]):
        yield Variant(name, "verifiers", True, {"verifier": name})
        if isinstance(rule := verify.verifier(name), TopK):
            yield Variant(f"plain, top_k={rule.k}", "verifiers", False, {"top_k": rule.k})


def _over_temperatures(temperatures: Sequence[float], top_k: int) -> Iterator[Variant]:
    """These use "rejection", whose acceptance is sum(min(p, q)). Top-k cannot change an argmax."""
    for value in sorted(set(map(float, temperatures))):
        for cut in (None, top_k) if value else (None,):
            options = {"verifier": "rejection", "temperature": value, "top_k": cut}
            yield Variant(f"temperature={value:g}, top_k={cut}", "temperatures", True, options)


def _check(
    prompts: object, names: object, temps: object, top_k: int, options: dict[str, Any]
) -> None:
    check_comparable("sweep", prompts, options)
    if any(options.get(name) is not None for name in constraints.OPTIONS):
        raise OptionError("sweep measures free text, with no json_schema, regex or constraint.")
    if options.get("tree"):
        raise OptionError("A sweep compares the verifiers of chains, so it takes no tree.")
    if "verifier" in options:
        raise OptionError("sweep tries several verifiers. Give verifiers.")
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise OptionError(f"verifiers must be a list of names, not {names!r}.")
    if not isinstance(temps, list | tuple) or not (temps or names):
        raise OptionError(f"temperatures must be a list, not empty if verifiers is, not {temps!r}.")
    for temperature in temps:
        Options(temperature=temperature).checked()
    check_whole("A sweep's num_draft", options["num_draft"], least=1)
    check_whole("A sweep's seed", options["seed"], least=0)
    check_whole("curve_top_k", top_k, least=1)
