"""Trim a draft's vocabulary to one domain, and raise its acceptance there."""

from pathlib import Path

import specjax
from specjax.cli import run


def main(
    prompts: Path | None = None,
    out: Path = Path("checkpoints/cheaper"),
    minutes: float = 30,
) -> None:
    """Without --prompts, the target writes its own."""
    result = specjax.distill.train(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        out,
        prompts=prompts,
        minutes=minutes,
        vocab=8192,
        quantize="int8",
    )
    print(f"Acceptance {result.alpha_before:.3f} before, {result.alpha_after:.3f} after: {out}")


if __name__ == "__main__":
    run(main)
