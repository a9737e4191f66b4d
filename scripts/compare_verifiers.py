"""Tokens a round under each exact verifier, on the same prompts."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import specjax
from specjax.cli import run
from specjax.measure.tasks import default_examples
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts


def main(
    target: str,
    draft: str,
    prompts: Path | None = None,
    count: Annotated[int, typer.Option(min=2, help="Completions; prompts repeat.")] = 64,
    max_new_tokens: int = 96,
    num_draft: int = 4,
    temperature: float = 1.0,
) -> None:
    """The draft is loaded as int8."""
    examples = list(read_prompts(prompts)) if prompts else default_examples()
    chats = [as_chat(examples[i % len(examples)].prompt) for i in range(count)]
    model, small = specjax.load(target), specjax.load(draft, quantize="int8")
    options = {"temperature": temperature, "max_new_tokens": max_new_tokens, "num_draft": num_draft}
    print("| Verifier | Tokens a round | Standard error |\n|---|---|---|")
    for name in "block", "rejection", "coupled":
        outs = specjax.generate_batch(model, chats, draft=small, verifier=name, seed=0, **options)
        tokens, rounds = np.array([(o.stats.new_tokens, o.stats.rounds) for o in outs]).T
        rate = tokens.sum() / rounds.sum()
        error = (tokens - rate * rounds).std(ddof=1) / rounds.mean() / count**0.5
        print(f"| {name} | {rate:.2f} | {error:.2f} |", flush=True)


if __name__ == "__main__":
    run(main)
