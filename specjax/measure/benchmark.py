"""`specjax.bench`: times plain against speculative decoding, in one run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from specjax.errors import OptionError, PromptError
from specjax.generation import Completion, generate
from specjax.generation.api import checked_job
from specjax.generation.passes import time_passes
from specjax.generation.request import Prompt
from specjax.generation.settings import Settings, default_num_draft
from specjax.machine import device_name
from specjax.measure.comparison import Comparison, check_comparable, compare
from specjax.models import Model, as_target

FORMAT_VERSION = 1

_WARM_UP_TOKENS = 8
"""Enough to compile the programs and run a few rounds."""
_WIDTHS = 1, 2, 4, 8
"""The passes that are always timed. That of a fixed `num_draft` is added."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `specjax.bench`.

    Attributes:
        overall: The `Comparison` over all the prompts.
        tasks: A `Comparison` for each task. A plain list of prompts is the one task "all".
        pass_seconds: For each N, the time that the target takes to score N tokens in one pass.
            Speculation can pay only if this grows more slowly than N.
        compile_seconds: The time spent compiling, which is in no other figure.
        device: The name of the processor or accelerator.
        backend: The target's back end: "jax", or the instruction set of the CPU kernels.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> tasks = {"greeting": ["Hello"], "story": ["Once upon a time"]}
        >>> draft = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> report = specjax.bench(target, tasks, draft=draft, max_new_tokens=8)
        >>> list(report.tasks), list(report.pass_seconds)
        (['greeting', 'story'], [1, 2, 4, 8])
    """

    overall: Comparison
    tasks: dict[str, Comparison]
    pass_seconds: dict[int, float]
    compile_seconds: float
    device: str
    backend: str

    def as_dict(self) -> dict[str, Any]:
        """The document that `specjax bench --json` prints."""
        one = self.pass_seconds[1]
        return {
            "version": FORMAT_VERSION,
            "device": self.device,
            "backend": self.backend,
            **self.overall.as_dict(),
            "compile_seconds": self.compile_seconds,
            "tasks": {task: part.as_dict() for task, part in self.tasks.items()},
            "passes": [
                {"tokens": n, "verify_seconds": seconds, "generate_seconds": n * one}
                for n, seconds in self.pass_seconds.items()
            ],
        }


def bench(
    target: Model,
    prompts: Sequence[Prompt] | Mapping[str, Sequence[Prompt]],
    *,
    progress: Callable[[], object] | None = None,
    **options: Unpack[Settings],
) -> Report:
    """Completes each prompt with and without the draft, one at a time, and compares the two.

    Both kinds of decoding are warmed up, and then they take turns to go first.

    Args:
        target: A model from `load`.
        prompts: A list of prompts, or a mapping from each task's name to its list.
        progress: A function to call after each prompt.
        **options: Those of `generate`. `draft` is required; `cache` and `PerPrompt` are refused.

    Returns:
        A `Report`, with the speed-up of decoding and of the whole request, overall and by task.

    Raises:
        OptionError: There is no draft, or an option is unknown, out of range or refused.
        PromptError: A list of prompts is empty, or a prompt cannot be used. Every prompt is
            checked before any is timed.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> draft = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> report = specjax.bench(target, ["Hello", "Goodbye"], draft=draft, max_new_tokens=8)
        >>> report.overall.prompts, report.overall.identical, report.overall.speedup > 0
        (2, True, True)
    """
    tasks = dict(prompts) if isinstance(prompts, Mapping) else {"all": prompts}
    if options.get("draft") is None:
        raise OptionError("bench needs a draft to compare with plain decoding.")
    if not tasks or not all(isinstance(group, list | tuple) and group for group in tasks.values()):
        raise PromptError("bench takes a list of prompts, or a list for each task, and none empty.")
    model, flat = as_target(target), [(task, p) for task, group in tasks.items() for p in group]
    check_comparable("bench", flat, options)
    checked_job(target, [prompt for _, prompt in flat], 1, options)

    variants: list[dict[str, Any]] = [{**options, "draft": None}, {**options}]
    budget = min(_WARM_UP_TOKENS, variants[0].get("max_new_tokens", _WARM_UP_TOKENS))
    brief: dict[str, Any] = {"max_new_tokens": budget, "min_new_tokens": 0}
    warm = [generate(target, flat[0][1], **variant | brief) for variant in variants]
    pairs: dict[str, list[tuple[Completion, Completion]]] = {task: [] for task in tasks}
    for index, (task, prompt) in enumerate(flat):
        done = {i: generate(target, prompt, **variants[i]) for i in (index % 2, 1 - index % 2)}
        pairs[task].append((done[0], done[1]))
        if progress:
            progress()
    every = [pair for group in pairs.values() for pair in group]
    k = options.get("num_draft", default_num_draft(options))
    return Report(
        overall=compare(every, options),
        tasks={task: compare(group, options) for task, group in pairs.items()},
        pass_seconds=time_passes(model, (*_WIDTHS, k + 1) if isinstance(k, int) else _WIDTHS),
        compile_seconds=sum(out.stats.compile_seconds for pair in (warm, *every) for out in pair),
        device=device_name(model.placement.device),
        backend=model.backend or "jax",
    )
