"""Time, memory and compilations of `generate_batch`, as the number of prompts grows."""

import resource
import sys
from time import perf_counter
from typing import Annotated

import jax
import numpy as np
import typer

import specjax
from specjax.cli import run

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def main(
    target: str,
    count: Annotated[list[int], typer.Option(min=8, help="Prompts. Repeatable.")] = [100, 1000],  # noqa: B006
) -> None:
    """Prompts of 1 to 64 random tokens, with budgets of 1 to 16, go through 8 rows with lookup."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    model = specjax.load(target)
    print(
        "| Prompts | Tokens | Seconds | ms a token | Peak GB | Compilations |\n" + "|---" * 6 + "|"
    )
    for size in sorted(count):
        random = np.random.default_rng(0)
        prompts = [random.integers(model.vocab_size, size=n) for n in random.integers(1, 65, size)]
        budgets = specjax.PerPrompt(random.integers(1, 17, size).tolist())
        events.clear()
        start = perf_counter()
        outs = specjax.generate_batch(model, prompts, draft="lookup", max_new_tokens=budgets)
        seconds = perf_counter() - start - outs[0].stats.compile_seconds
        tokens = sum(out.stats.prompt_tokens + out.stats.new_tokens for out in outs)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT / 1e9
        compiled = sum(name.endswith("backend_compile_duration") for name in events)
        print(
            f"| {size} | {tokens} | {seconds:.1f} | {1e3 * seconds / tokens:.2f} | {peak:.2f} "
            f"| {compiled} |",
            flush=True,
        )


if __name__ == "__main__":
    run(main)
