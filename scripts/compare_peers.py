"""specjax, llama.cpp and transformers on the same weights and prompts, in one run."""

import importlib.util
import statistics
from pathlib import Path
from typing import Annotated

from peers import ours, report, system
from peers.llama_cpp import PROGRAMS, LlamaCpp
from peers.race import Decode, Notebook, Prompt, race
from typer import Option

import specjax
from specjax.cli import run
from specjax.generation.request import prepare
from specjax.machine import device_name
from specjax.measure.benchmark import time_passes
from specjax.measure.tasks import by_task, default_examples
from specjax.models.checkpoint import Checkpoint
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts

_SHORT_PROMPT = "Name three rivers."
_TURNS = 3


def main(
    binaries: Annotated[Path, Option(help="llama.cpp's folder of programs, from a native build.")],
    gguf_16: Annotated[Path, Option(exists=True, help="The target at 16 bits.")],
    gguf_8: Annotated[Path, Option(exists=True, help="The target as Q8_0.")],
    gguf_draft: Annotated[Path, Option(exists=True, help="The draft as Q8_0.")],
    out: Annotated[Path, Option(help="A folder. The same command again goes on from it.")],
    target: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts: Path | None = None,
    limit: Annotated[int, Option(min=1, help="Prompts of each task.")] = 2,
    max_new_tokens: Annotated[int, Option(min=16)] = 96,
) -> None:
    """Finds each peer's fastest settings on two prompts, and then compares those on all."""
    for path in (binaries / name for name in PROGRAMS):
        if not path.is_file():
            raise specjax.OptionError(f"There is no {path}. Build it, or mend --binaries.")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise specjax.OptionError("This needs transformers: pip install '.[reference]'.")
    from peers import hugging_face

    asked, llama = _prompts(target, prompts, limit), LlamaCpp(binaries, gguf_draft)
    settings = [
        specjax.__version__,
        device_name(),
        target,
        draft,
        *map(str, (binaries, gguf_16, gguf_8, gguf_draft)),
    ]
    texts = [prompt.text for prompt in asked]
    book = Notebook(out / "times.json", {"run": settings, "prompts": texts, "new": max_new_tokens})
    starts = {
        "specjax": ours.first_token(target, _SHORT_PROMPT),
        "with the draft": ours.first_token(target, _SHORT_PROMPT, "--draft", f"{draft}+lookup"),
        "transformers": hugging_face.first_token(target, _SHORT_PROMPT),
    }
    started = {n: book.get(f"start, {n}", system.second_start, c) for n, c in starts.items()}
    peers = {
        "llama.cpp, 16 bits": llama.settings(gguf_16),
        "llama.cpp, Q8_0": llama.settings(gguf_8),
        "transformers": hugging_face.settings(target, draft),
    }
    best = dict(_fastest(book, name, field, asked, max_new_tokens) for name, field in peers.items())

    model, narrow = specjax.load(target), specjax.load(target, quantize="int8")
    small = specjax.load(draft, quantize="int8")
    own = {
        "specjax, plain": ours.entry(model, None),
        "specjax": ours.entry(model, [small, "lookup"]),
        "specjax, int8": ours.entry(narrow, [small, "lookup"]),
    }
    speeds = race(book, "final", own | best, asked, max_new_tokens)
    plain, fast, int8, wide, q8, torch = speeds.values()

    turns = [
        [
            book.get(f"bandwidth {turn}", system.bandwidth),
            book.get(f"prompt {turn}, specjax", ours.prompt_rate, model, 384),
            book.get(f"prompt {turn}, llama.cpp", llama.rate, gguf_16, 384, 0, 1),
            book.get(f"draft {turn}, specjax", ours.step_rate, small, 128),
            book.get(f"draft {turn}, llama.cpp", llama.rate, gguf_draft, 0, 128, 1),
        ]
        for turn in range(_TURNS)
    ]
    limit, reads, their_reads, steps, their_steps = map(statistics.median, zip(*turns, strict=True))
    one, four = book.get("passes", lambda: list(time_passes(model, (1, 4), 500).values()))
    exact, rounded = book.get(
        "perplexity", lambda: [ours.perplexity(m, asked) for m in (model, narrow)]
    )
    traffic = ours.weight_bytes(model) * plain
    figures = {
        "Speculative over plain": f"{fast / plain:.2f}",
        "Over llama.cpp's best at 16 bits": f"{fast / wide:.2f}",
        "int8 over llama.cpp's best at Q8_0": f"{int8 / q8:.2f}",
        "Perplexity of int8 over 16 bits": f"{rounded / exact:.3f}",
        "Over transformers' best": f"{fast / torch:.2f}",
        "Plain decoding's weight traffic": f"{traffic / limit:.0%} of {limit / 1e9:.1f} GB/s",
        "Pass of 4 tokens over 1, at a context of 500": f"{four / one:.2f}",
        "Step of the 8-bit draft": f"{1e3 / steps:.1f} ms; llama.cpp {1e3 / their_steps:.1f}",
        "Prompt of 384 tokens": f"{reads:.0f} tokens/s, {reads / their_reads:.2f} times llama.cpp",
        "Second start, to one token": "; ".join(f"{n} {s:.1f} s" for n, s in started.items()),
    }
    print(report.write(out, speeds, figures))


def _prompts(target: str, path: Path | None, limit: int) -> list[Prompt]:
    groups = by_task(read_prompts(path) if path else default_examples())
    chats = [as_chat(example.prompt) for group in groups.values() for example in group[:limit]]
    description = Checkpoint.open(target).description
    rows = [request.tokens.tolist() for request in prepare(description, chats, {})]
    return [Prompt(description.tokenizer.decode(ids), ids) for ids in rows]


def _fastest(
    book: Notebook, peer: str, field: dict[str, Decode], prompts: list[Prompt], budget: int
) -> tuple[str, Decode]:
    """A peer's fastest settings, tried on a shorter and a longer prompt with half the budget."""
    ordered = sorted(prompts, key=lambda prompt: len(prompt.ids))
    chosen = [ordered[len(ordered) // 4], ordered[len(ordered) * 3 // 4]]
    speeds = race(book, f"{peer}, heat", field, chosen, budget // 2)
    winner = max(speeds, key=speeds.get)
    return f"{peer} ({winner})", field[winner]


if __name__ == "__main__":
    run(main)
