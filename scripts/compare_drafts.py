"""Measure drafts of one target: acceptance on many prompts, then speed on a few, in one run."""

import itertools
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from interleaving import interleaved_timing

import specjax
from specjax.cli import run
from specjax.generation.completion import total
from specjax.generation.passes import time_draft_step
from specjax.measure.tasks import by_task, default_examples
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts


def main(
    target: str,
    drafts: list[str],
    prompts: Path | None = None,
    task: Annotated[list[str] | None, typer.Option(help="Only this task. Repeatable.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Prompts of each task, for alpha.")] = 20,
    timed: Annotated[int, typer.Option(min=1, help="Prompts of each task, for speed.")] = 2,
    max_new_tokens: int = 96,
    num_draft: Annotated[int, typer.Option(min=0, help="0 stands for auto.")] = 3,
    counted: Annotated[int, typer.Option(min=1, help="Drafts for alpha, under auto.")] = 3,
    temperature: float = 1.0,
) -> None:
    """Drafts are loaded as int8."""
    groups = by_task(read_prompts(prompts) if prompts else default_examples())
    if missing := set(task or ()) - groups.keys():
        raise specjax.PromptError(f"No prompt has the task {min(missing)}.")

    def chats(count):
        examples = itertools.chain(*(groups[name][:count] for name in task or groups))
        return [as_chat(example.prompt) for example in examples]

    model = specjax.load(target)
    variants = {"plain": None} | {name: specjax.load(name, quantize="int8") for name in drafts}
    options = {"temperature": temperature, "max_new_tokens": max_new_tokens}
    options["num_draft"] = num_draft or "auto"
    runs = {name: [] for name in variants}
    for seed, chat in enumerate(chats(timed)):
        each = {name: options | {"draft": draft, "seed": seed} for name, draft in variants.items()}
        for name, stats in interleaved_timing(model, [chat], each):
            runs[name].append(stats)

    plain = total(runs["plain"]).tokens_per_second
    print(
        "| Draft | alpha | Tokens a round | Step, ms | Tokens/s | Over plain |\n" + "|---" * 6 + "|"
    )
    print(f"| none | | | | {plain:.1f} | 1.00 |", flush=True)
    # The drafts take turns, so that the machine's drift does not affect their ratio.
    turns = [[_step(variants[name]) for name in drafts] for _ in range(9)]
    options["num_draft"] = num_draft or counted  # in a batch, "auto" may draft nothing to measure
    for name, step in zip(drafts, 1e3 * np.median(turns, 0), strict=True):
        outs = specjax.generate_batch(model, chats(limit), draft=variants[name], seed=0, **options)
        stats, speed = total(out.stats for out in outs), total(runs[name]).tokens_per_second
        kept = f"{stats.alpha:.3f} | {stats.tokens_per_round:.2f}"
        step = "" if np.isnan(step) else f"{step:.1f}"
        print(f"| {name} | {kept} | {step} | {speed:.1f} | {speed / plain:.2f} |", flush=True)


def _step(draft):
    """The seconds of one draft step, or NaN for a head, which cannot run without its target."""
    return np.nan if draft.description.is_head else time_draft_step(draft)


if __name__ == "__main__":
    run(main)
