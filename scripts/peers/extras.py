"""Measurements beside the race: the start, single passes, bandwidth and perplexity."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from peers import ours, system
from peers.llama_cpp import LlamaCpp
from peers.race import Notebook, Prompt
from specjax import Model
from specjax.generation.passes import time_passes

_SHORT_PROMPT = "Name three rivers."
_TURNS = 3
"""The fewest readings whose median ignores one slow spell."""
_PROMPT_TOKENS = 384
"""Whole chunks for specjax, and a single pass for llama.cpp."""
_DRAFT_STEPS = 128
"""The number that llama-bench times by default."""
_CONTEXT = 500
"""The tokens before a timed pass: enough for attention to count."""


def starts(book: Notebook, target: str, draft: str, with_transformers: bool) -> dict[str, str]:
    commands = {
        "specjax": ours.first_token(target, _SHORT_PROMPT),
        "with the draft": ours.first_token(target, _SHORT_PROMPT, "--draft", f"{draft}+lookup"),
    }
    if with_transformers:
        from peers import hugging_face

        commands["transformers"] = hugging_face.first_token(target, _SHORT_PROMPT)
    seconds = {n: book.get(f"start, {n}", system.second_start, c) for n, c in commands.items()}
    return {"Second start, to one token": "; ".join(f"{n} {s:.1f} s" for n, s in seconds.items())}


def perplexities(
    book: Notebook, models: Mapping[str, Model], prompts: Sequence[Prompt]
) -> dict[str, str]:
    found = {
        n: book.get(f"perplexity, {n}", ours.perplexity, m, prompts) for n, m in models.items()
    }
    exact = found.pop(ours.WIDE)
    return {f"Perplexity of {n} over {ours.WIDE}": f"{x / exact:.3f}" for n, x in found.items()}


def passes(book: Notebook, model: Model, plain_speed: float) -> dict[str, str]:
    """How near plain decoding is to the memory's limit, and what three more rows cost."""
    limit = _medians(book, "bandwidth", {"NumPy": system.bandwidth})["NumPy"]
    one, four = book.get("passes", lambda: list(time_passes(model, (1, 4), _CONTEXT).values()))
    traffic = ours.weight_bytes(model) * plain_speed
    return {
        "Plain decoding's weight traffic": f"{traffic / limit:.0%} of {limit / 1e9:.1f} GB/s",
        f"Pass of 4 tokens over 1, at a context of {_CONTEXT}": f"{four / one:.2f}",
    }


def long_prompt(book: Notebook, model: Model, llama: LlamaCpp, gguf: Path) -> dict[str, str]:
    measures = {
        "specjax": partial(ours.prompt_rate, model, _PROMPT_TOKENS),
        "llama.cpp": partial(llama.rate, gguf, _PROMPT_TOKENS, 0),
    }
    own, theirs = _medians(book, "prompt", measures).values()
    result = f"{own:.0f} tokens/s, {own / theirs:.2f} times llama.cpp"
    return {f"Prompt of {_PROMPT_TOKENS} tokens, at 16 bits": result}


def draft_step(book: Notebook, draft: Model, llama: LlamaCpp) -> dict[str, str]:
    measures = {
        "specjax": partial(ours.step_rate, draft, _DRAFT_STEPS),
        "llama.cpp": partial(llama.rate, llama.drafts["Q8_0"], 0, _DRAFT_STEPS),
    }
    own, theirs = _medians(book, "draft", measures).values()
    return {"Step of the 8-bit draft": f"{1e3 / own:.1f} ms; llama.cpp {1e3 / theirs:.1f}"}


def _medians(
    book: Notebook, title: str, measures: Mapping[str, Callable[[], float]]
) -> dict[str, float]:
    """The median of each measure, over readings at which they take turns."""
    turns = [
        {name: book.get(f"{title} {turn}, {name}", read) for name, read in measures.items()}
        for turn in range(_TURNS)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in measures}
