"""Train a head from nothing, for greedy decoding."""

from pathlib import Path

import specjax
from specjax.cli import run


def main(
    prompts: Path | None = None,
    out: Path = Path("checkpoints/head"),
    minutes: float = 30,
    head_type: str = "eagle3",
    target: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    vocab: int | None = None,
) -> None:
    """Without --prompts, the target writes its own. The same command again resumes."""
    result = specjax.distill.train(
        # int8 writes the data sooner, and the head serves the target at any precision.
        specjax.load(target, quantize="int8"),
        out=out,
        head_type=head_type,
        prompts=prompts,
        minutes=minutes,
        vocab=vocab,
        temperature=0.0,
        held_out=32,
    )
    for name, slots in ("training", result.held_out_slots), ("decoding", result.decoded_slots):
        print(f"Acceptance by slot in {name}: {', '.join(f'{share:.3f}' for share in slots)}")
    print(f"The head is in {out}, with its curve.")


if __name__ == "__main__":
    run(main)
