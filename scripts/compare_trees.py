"""Trees against chains for one pair: tokens a round under each rule, or speed under "auto"."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import traversal
import typer
from interleaving import interleaved_timing

import specjax
from specjax.cli import run
from specjax.generation.completion import total
from specjax.measure.tasks import by_task, read_examples
from specjax.text.chat import as_chat


def main(
    target: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts: Path | None = None,
    task: Annotated[list[str] | None, typer.Option(help="Only this task. Repeatable.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Prompts of each task.")] = 2,
    max_new_tokens: int = 96,
    tree: Annotated[int, typer.Option(min=1)] = 15,
    chain: Annotated[int, typer.Option(min=1)] = 7,
    temperature: Annotated[float, typer.Option(help="At 1, traversal is measured too.")] = 0.0,
    quantize: Annotated[str | None, typer.Option(help="The target's format.")] = None,
    speed: Annotated[bool, typer.Option("--speed", help="Time auto, with trees and not.")] = False,
) -> None:
    """The draft is loaded as int8."""
    groups = by_task(read_examples(prompts, None))
    if missing := set(task or ()) - groups.keys():
        raise specjax.PromptError(f"No prompt has the task {min(missing)}.")
    chats = [as_chat(each.prompt) for name in task or groups for each in groups[name][:limit]]
    model, small = specjax.load(target, quantize=quantize), specjax.load(draft, quantize="int8")
    options = {"draft": small, "max_new_tokens": max_new_tokens, "temperature": temperature}
    if speed:
        return _speed(model, chats, options, tree)
    shapes = {f"chain of {chain}": {"num_draft": chain}}
    shapes[f"tree of {tree}"] = {"num_draft": min(tree, 15), "tree": tree}
    counts = defaultdict(list)
    for seed, chat in enumerate(chats):
        shared = options | {"seed": seed, "cache": specjax.PromptCache()}
        for verifier in ["block", "coupled"] if temperature else ["block"]:
            for name, shape in shapes.items():
                stats = specjax.generate(model, chat, verifier=verifier, **shared, **shape).stats
                counts[name, verifier].append((stats.new_tokens, stats.rounds))
        if temperature == 1 and not small.description.is_head:
            given = model.tokenizer.encode(chat), traversal.best_shape(tree, tree), max_new_tokens
            tokens, rounds = traversal.decode(model, small, *given, seed)
            counts[f"fixed tree of {tree}", "traversal"].append((len(tokens), rounds))
    print("| Drafts | Verifier | Tokens a round | Standard error |\n" + "|---" * 4 + "|")
    for (name, verifier), pairs in counts.items():
        tokens, rounds = np.transpose(pairs)
        mean = tokens.sum() / rounds.sum()
        error = np.linalg.norm(tokens - mean * rounds) / rounds.sum()
        print(f"| {name} | {verifier} | {mean:.2f} | {error:.2f} |")


def _speed(model, chats, options, tree: int) -> None:
    variants = {"plain": {"draft": None}, "chains": {}, "trees allowed": {"tree": tree}}
    runs = defaultdict(list)
    for seed, chat in enumerate(chats):
        each = {name: options | {"seed": seed} | own for name, own in variants.items()}
        for name, stats in interleaved_timing(model, [chat], each):
            runs[name].append(stats)
    totals = {name: total(runs[name]) for name in variants}
    print("| auto | Drafts a round | Tokens a round | Tokens/s | Over plain | Over chains |")
    print("|---" * 6 + "|")
    for name, stats in totals.items():
        rounds = stats.drafted / stats.rounds, stats.tokens_per_round, stats.tokens_per_second
        ratios = (rounds[-1] / totals[base].tokens_per_second for base in ("plain", "chains"))
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in (*rounds, *ratios))} |")


if __name__ == "__main__":
    run(main)
