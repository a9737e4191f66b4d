"""Teach a base model to draft for a chat model, as you would after fine-tuning a target."""

from pathlib import Path

import specjax
from specjax.cli import run


def main(
    prompts: Path | None = None,
    out: Path = Path("checkpoints/aligned"),
    steps: int | None = None,
) -> None:
    """Without --prompts, the target writes its own. Without --steps, the run takes 30 minutes."""
    result = specjax.distill.train(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "HuggingFaceTB/SmolLM2-135M",
        out,
        prompts=prompts,
        steps=steps,
        quantize="int8",
        loss="tv",
        # So large a target writes little in this time, and many short responses are more varied.
        max_new_tokens=64,
        shard_size=64,
    )
    print(f"Acceptance {result.alpha_before:.3f} before, {result.alpha_after:.3f} after: {out}")


if __name__ == "__main__":
    run(main)
