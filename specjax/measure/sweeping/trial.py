"""The completions that a sweep makes: each prompt in each way."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax import verify
from specjax.errors import OptionError, PromptError
from specjax.generation import PromptCache, generate
from specjax.generation.records import as_record
from specjax.generation.request import Prompt, prepare
from specjax.machine import device_name
from specjax.measure.comparison import check_alike
from specjax.measure.forcing import teacher_forced
from specjax.models import Model
from specjax.sampling import Options, distribution
from specjax.sampling.values import is_whole
from specjax.verify.lossy import TopK

CONTROL, PLAIN = "block", "plain"

_FULL = {
    "verifiers": (
        *("top-k:2", "top-k:3", "top-k:10", "lenience:0.7", "lenience:0.3", "lenience:0.1"),
        *("gap:0.6", "gap:2", "typical:0.09"),
    ),
    "temperatures": (0.0, 0.5, 1.0, 1.5, 2.0),
    "max_new_tokens": 96,
}
_QUICK = {
    "verifiers": ("top-k:3", "lenience:0.3", "gap:0.6", "typical:0.09"),
    "temperatures": (0.0, 1.0, 2.0),
    "max_new_tokens": 24,
}
QUICK_PROMPTS = 3


class Way(NamedTuple):
    """One row of a table."""

    name: str
    table: str
    """"verifiers" or "temperatures"."""
    drafts: bool
    options: dict[str, Any]
    """Those that differ from the trial's."""


@dataclass(frozen=True)
class Trial:
    """The ways take turns on each prompt, with one seed, so that drift and luck hit all alike."""

    prompts: Sequence[Prompt]
    ways: list[Way]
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
        preset: Any = _QUICK if quick else _FULL
        names = preset["verifiers"] if verifiers is None else verifiers
        heats = preset["temperatures"] if temperatures is None else temperatures
        given = {"temperature": 1.0, "num_draft": 4, "seed": 0}
        given |= {"max_new_tokens": preset["max_new_tokens"], **options}
        _check(prompts, names, heats, curve_top_k, given)
        ways = [*_over_verifiers(names), *_over_temperatures(heats, curve_top_k)]
        return cls(prompts[: QUICK_PROMPTS if quick else None], ways, given)

    @property
    def runs(self) -> list[tuple[int, Way]]:
        return [(number, way) for number in range(len(self.prompts)) for way in self.ways]

    def options_of(self, number: int, way: Way) -> Any:
        seed = {"seed": self.options["seed"] + number}
        return {"verifier": CONTROL, "top_k": None} | self.options | way.options | seed

    def run(
        self, target: Model, draft: Any, skip: Container[int] = ()
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each run's index and record."""
        caches = {True: PromptCache(), False: PromptCache()}  # a prompt is read once for each
        for index, (number, way) in enumerate(self.runs):
            if index in skip:
                continue
            prompt, options = self.prompts[number], self.options_of(number, way)
            helpers = {"draft": draft if way.drafts else None, "cache": caches[way.drafts]}
            out = generate(target, prompt, **options | helpers)
            record = as_record(out) | {"distance": out.stats.distance, "device": device_name()}
            if not way.drafts and "top_k" in way.options:
                request = prepare(target, [prompt], options | {"top_k": self.options.get("top_k")})[
                    0
                ]
                pair = (
                    request.options,
                    replace(request.options, top_k=way.options["top_k"]).checked(),
                )
                found = teacher_forced(target, request, np.array(out.tokens), _distances, pair)
                record["distance"] = float(found.sum())
            yield index, record


def _distances(logits: Array, tokens: Array, pair: tuple[Options, Options]) -> Array:
    one, other = (distribution(logits[None], options.for_rows(1))[0] for options in pair)
    return jnp.abs(one - other).sum(-1) / 2


def _over_verifiers(names: Sequence[str]) -> Iterator[Way]:
    if not names:
        return
    yield Way(PLAIN, "verifiers", False, {})
    for name in dict.fromkeys([CONTROL, *names]):
        yield Way(name, "verifiers", True, {"verifier": name})
        if isinstance(rule := verify.verifier(name), TopK):
            yield Way(f"{PLAIN}, top_k={rule.k}", "verifiers", False, {"top_k": rule.k})


def _over_temperatures(heats: Sequence[float], top_k: int) -> Iterator[Way]:
    """Under `rejection`, which the theorem is about. No filter changes a greedy text."""
    for heat in sorted(set(map(float, heats))):
        for cut in (None, top_k) if heat else (None,):
            options = {"verifier": "rejection", "temperature": heat, "top_k": cut}
            yield Way(f"temperature={heat:g}, top_k={cut}", "temperatures", True, options)


def _check(prompts: Any, names: Any, heats: Any, top_k: Any, options: Mapping[str, Any]) -> None:
    check_alike("sweep", options)
    if not isinstance(prompts, list | tuple) or not prompts:
        raise PromptError(f"sweep takes a list of prompts, not {prompts!r:.80}.")
    if options.get("json_schema") is not None or options.get("regex") is not None:
        raise OptionError("sweep measures free text, so it takes no json_schema or regex.")
    if "verifier" in options:
        raise OptionError("sweep tries several verifiers. Give verifiers.")
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise OptionError(f"verifiers must be a list of names, not {names!r}.")
    if not isinstance(heats, list | tuple) or not (heats or names):
        raise OptionError(f"temperatures must be a list, not empty if verifiers is, not {heats!r}.")
    for heat in heats:
        Options(temperature=heat).checked()
    wholes = {"num_draft": (options["num_draft"], 1), "seed": (options["seed"], 0)}
    for name, (value, least) in (wholes | {"curve_top_k": (top_k, 1)}).items():
        if not is_whole(value) or value < least:
            raise OptionError(f"A sweep's {name} is a whole number from {least}, not {value!r}.")
