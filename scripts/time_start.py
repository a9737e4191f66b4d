"""What a first request waits for with empty caches, and a later one that needs a longer cache."""

import os
import tempfile
from time import perf_counter
from typing import Annotated

import jax
from typer import Option

import specjax
from specjax.cli import run
from specjax.generation.passes import time_passes
from specjax.text.chat import as_chat

_PROMPT = "Name three rivers."


def main(
    target: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    longer: Annotated[int, Option(min=1, help="The later request's budget.")] = 4000,
) -> None:
    """The draft is int8, with lookup. Each time is from the call, and includes the prompt."""
    jax.config.update("jax_enable_compilation_cache", False)
    start = perf_counter()
    model, small = specjax.load(target), specjax.load(draft, quantize="int8")
    times = {"Loading both models": perf_counter() - start}
    prompt = as_chat(_PROMPT) if model.tokenizer.chat_template else _PROMPT
    with tempfile.TemporaryDirectory() as empty:
        os.environ["XDG_CACHE_HOME"] = empty
        for name, budget in ("First request", 96), ("Longer request", longer):
            start, options = perf_counter(), {"max_new_tokens": budget, "min_new_tokens": 3}
            pieces = specjax.stream(model, prompt, draft=[small, "lookup"], **options)
            for place, _ in zip(("first", "second"), pieces, strict=False):
                times[f"{name}, to its {place} round's end"] = perf_counter() - start
            pieces.close()
    one = time_passes(model, [1])[1]
    print(f"| Wait | Seconds | Plain passes, of {1e3 * one:.0f} ms |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds:.1f} | {seconds / one:.1f} |")


if __name__ == "__main__":
    run(main)
