"""Where speculation has least to give: a useless draft, and batches."""

import dataclasses
from pathlib import Path
from typing import Annotated

from interleaving import interleaved_timing
from typer import Option

import specjax
from specjax.cli import run
from specjax.generation.completion import total
from specjax.measure.tasks import default_examples, interleave_tasks
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts


def main(
    target: str,
    draft: str,
    prompts: Path | None = None,
    batch: Annotated[list[int], Option(min=1, help="Repeatable.")] = [1, 4, 16],  # noqa: B006
    turns: Annotated[int, Option(min=1, help="Batches of each size.")] = 2,
    max_new_tokens: int = 96,
    temperature: float = 0.0,
) -> None:
    """The draft is int8, with lookup. The useless one has its layers reversed, and no lookup."""
    model, small = specjax.load(target), specjax.load(draft, quantize="int8")
    layers = small.weights["layers"]
    backwards = dict(zip(layers, reversed(layers.values()), strict=True))
    useless = dataclasses.replace(small, weights=small.weights | {"layers": backwards})
    variants = {"plain": None, "good": [small, "lookup"], "useless": useless}
    examples = interleave_tasks(read_prompts(prompts) if prompts else default_examples())
    asked = [as_chat(e.prompt) if model.tokenizer.chat_template else e.prompt for e in examples]
    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": 0}

    print("| Batch | Plain, tokens/s a row | With the draft | With a useless one |")
    print("|---|---|---|---|")
    for size in batch:
        stats = {name: [] for name in variants}
        for turn in range(turns):
            rows = [asked[(turn * size + row) % len(asked)] for row in range(size)]
            each = {name: options | {"draft": drafter} for name, drafter in variants.items()}
            for name, part in interleaved_timing(model, rows, each):
                stats[name].append(part)
        plain, good, bad = (total(parts).tokens_per_second for parts in stats.values())
        print(f"| {size} | {plain:.1f} | {good / plain:.2f} | {bad / plain:.2f} |", flush=True)


if __name__ == "__main__":
    run(main)
