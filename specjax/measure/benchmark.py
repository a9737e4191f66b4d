"""Plain against speculative decoding, in one run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from specjax.errors import OptionError, PromptError
from specjax.generation import Completion, generate
from specjax.generation.api import checked_job
from specjax.generation.request import Prompt
from specjax.generation.settings import Settings, default_num_draft
from specjax.machine import device_name
from specjax.measure.comparison import Comparison, check_alike, compare, should_match
from specjax.measure.passes import time_passes
from specjax.models import Model

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `bench` measured."""

    overall: Comparison
    tasks: dict[str, Comparison]
    pass_seconds: dict[int, float]
    """The time for the target to score N tokens at once."""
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

    `prompts` is a list, or a mapping from each task to its list. The options are those of
    `generate`. Both ways are warmed up, and they take turns to go first. `progress` is called after
    each prompt.
    """
    tasks = dict(prompts) if isinstance(prompts, Mapping) else {"all": prompts}
    flat = _checked(target, tasks, options)
    ways: list[Any] = [{**options, "draft": None}, options]
    warm = [generate(target, flat[0][1], **_briefly(way)) for way in ways]
    pairs: dict[str, list[tuple[Completion, Completion]]] = {task: [] for task in tasks}
    for index, (task, prompt) in enumerate(flat):
        done = {i: generate(target, prompt, **ways[i]) for i in (index % 2, 1 - index % 2)}
        pairs[task].append((done[0], done[1]))
        if progress:
            progress()
    every = [pair for group in pairs.values() for pair in group]
    alike, k = should_match(options), options.get("num_draft", default_num_draft(options))
    return Report(
        overall=compare(every, alike),
        tasks={task: compare(group, alike) for task, group in pairs.items()},
        pass_seconds=time_passes(target, (1, 2, 4, 8, k + 1 if isinstance(k, int) else 1)),
        compile_seconds=sum(out.stats.compile_seconds for pair in (warm, *every) for out in pair),
        device=device_name(),
        backend=getattr(target, "backend", "jax"),
    )


def _briefly(options: dict[str, Any]) -> Any:
    budget = min(8, options.get("max_new_tokens", 8))
    return options | {"max_new_tokens": budget, "min_new_tokens": 0}


def _checked(
    target: Model, tasks: Mapping[str, Sequence[Prompt]], options: Mapping[str, Any]
) -> list[tuple[str, Prompt]]:
    """Each task and prompt. A fault in the last prompt shows now, not after all the others."""
    if options.get("draft") is None:
        raise OptionError("bench needs a draft to compare with plain decoding.")
    check_alike("bench", options)
    if not tasks or not all(isinstance(group, list | tuple) and group for group in tasks.values()):
        raise PromptError("bench takes a list of prompts, or a list for each task, and none empty.")
    flat = [(task, prompt) for task, group in tasks.items() for prompt in group]
    checked_job(target, [prompt for _, prompt in flat], 1, options)
    return flat
