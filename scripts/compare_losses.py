"""Train one small draft with each loss and each source of data, for equal steps and several seeds.

It is resumable: finished runs are read back, not repeated. Their drafts take 2 GB in all.
"""

import hashlib
import json
import shutil
import statistics
from pathlib import Path
from typing import Annotated

import typer

import specjax
from specjax.cli import run
from specjax.files import write_text
from specjax.measure.tasks import default_examples
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUTHOR = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = {"vocab": 4096, "learning_rate": 3e-4, "held_out": 12, "max_new_tokens": 96}
PROMPTS = 108


def write_answers(asked: list, path: Path) -> None:
    """Given text, for `--data text`: another model's answers."""
    chats = list(map(as_chat, asked))
    outs = specjax.generate_batch(
        specjax.load(AUTHOR), chats, batch_size=16, temperature=1.0, max_new_tokens=96, seed=0
    )
    records = ({"messages": c, "completion": o.text} for c, o in zip(chats, outs, strict=True))
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def main(
    prompts: Path | None = None,
    out: Path = Path("checkpoints/losses"),
    steps: int = 20,
    seeds: Annotated[int, typer.Option(min=1)] = 2,
) -> None:
    """Without --prompts it uses the benchmark's six, which is only enough to try it."""
    examples = list(read_prompts(prompts)) if prompts else default_examples()
    asked = [example.prompt for example in examples[:PROMPTS]]
    out /= f"{steps}-steps-{hashlib.sha256(repr(asked).encode()).hexdigest()[:8]}"
    if not (answers := out / "answers.jsonl").exists():
        write_answers(asked, answers)

    def train(draft, name, **settings):
        arguments = {"prompts": answers, "steps": steps, "quiet": True, **SETTINGS, **settings}
        result = specjax.distill.train(TARGET, draft, out / name, **arguments)
        shutil.rmtree(out / name / "training", ignore_errors=True)
        return result

    start = train(TARGET, "start", layers=6, loss="kl")
    print(f"Each run starts from held-out alpha {start.held_out_alpha:.3f}.\n")
    print("| Loss | Data | Held-out alpha | Range over seeds | By the decoder | Seconds |")
    print("|---|---|---|---|---|---|")
    runs = [(loss, "target") for loss in specjax.distill.losses.BY_NAME]
    for loss, data in runs + [("hybrid", data) for data in ("draft", "mix", "text")]:
        results = [
            train(out / "start", f"{loss}-{data}-{seed}", loss=loss, data=data, seed=seed + 1)
            for seed in range(seeds)
        ]
        alphas = [result.held_out_alpha for result in results]
        decoded = statistics.mean(result.alpha_after for result in results)
        print(
            f"| {loss} | {data} | {statistics.mean(alphas):.3f} | {max(alphas) - min(alphas):.3f} "
            f"| {decoded:.3f} | {min(result.seconds for result in results):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    run(main)
