"""One model in one format: beside llama.cpp, against the memory's limit, and under "auto"."""

import statistics
from pathlib import Path
from typing import Annotated

from peers import ours, system
from peers.llama_cpp import LlamaCpp
from typer import Option

import specjax
from specjax.cli import run
from specjax.measure.tasks import by_task, default_examples
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts

PROMPT, NEW = 128, 32
"""The tokens that each program reads, and that it writes from an empty context."""


def main(
    target: str,
    *,
    binaries: Annotated[Path, Option(help="The folder of a native build's llama-bench.")],
    gguf: Annotated[Path, Option(exists=True, help="The same model, in a like format.")],
    quantize: str | None = None,
    prompts: Path | None = None,
    turns: Annotated[int, Option(min=1)] = 3,
    max_new_tokens: Annotated[int, Option(min=2)] = 48,
) -> None:
    """The contenders take turns. "auto" drafts by lookup, on one prompt of each task."""
    model, llama = specjax.load(target, quantize=quantize), LlamaCpp(binaries, {})
    measures = {
        "Decoding, specjax": lambda: ours.step_rate(model, NEW),
        "Decoding, llama.cpp": lambda: llama.rate(gguf, 0, NEW),
        "Prompt, specjax": lambda: ours.prompt_rate(model, PROMPT),
        "Prompt, llama.cpp": lambda: llama.rate(gguf, PROMPT, 0),
        "Decoding, at the memory's limit": lambda: system.bandwidth() / ours.weight_bytes(model),
    }
    rates = [[measure() for measure in measures.values()] for _ in range(turns)]
    for name, each in zip(measures, zip(*rates, strict=True), strict=True):
        print(f"{name}: {statistics.median(each):.1f} tokens/s")
    for task, examples in by_task(read_prompts(prompts) if prompts else default_examples()).items():
        ratio = _auto_over_plain(model, as_chat(examples[0].prompt), max_new_tokens, turns)
        print(f"auto over plain, {task}: {ratio:.2f}")


def _auto_over_plain(model, chat, budget, turns):
    """Each keeps its prompt's caches from one turn to the next, since only decoding is timed."""
    caches, ratios = {None: specjax.PromptCache(), "lookup": specjax.PromptCache()}, []
    for _ in range(turns):
        plain, drafted = (
            specjax.generate(model, chat, draft=draft, cache=cache, max_new_tokens=budget)
            for draft, cache in caches.items()
        )
        if drafted.tokens != plain.tokens:
            raise specjax.SpecjaxError("Speculation changed a greedy text.")
        ratios.append(drafted.stats.tokens_per_second / plain.stats.tokens_per_second)
    return statistics.median(ratios)


if __name__ == "__main__":
    run(main)
