"""The README of a run's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specjax.distill.result import Result
from specjax.files import write_text

_HEAD_USE = "speculators", "load it with `speculators` or vLLM. It is an EAGLE-3 head."
_MODEL_USE = (
    "transformers",
    "load it in transformers as an `assistant_model`.\n"
    "If there is a `draft_vocab.json`, the figure is with its tokens; only specjax applies it.",
)


def write_card(
    folder: Path, names: Mapping[str, str], settings: Mapping[str, Any], result: Result
) -> None:
    listed = "\n".join(f"| {name} | {value} |" for name, value in settings.items())
    library, use = _HEAD_USE if result.held_out_slots else _MODEL_USE
    card = f"""\
---
library_name: {library}
tags: [speculative-decoding, specjax]
---

# A draft for {names["target"]}

Distilled with specjax from {names["draft"]}, on {names["prompts"]}, for {result.steps} steps
({result.tokens:,} response tokens, {result.seconds / 60:.1f} minutes). These are the weights of
step {result.best_step}, the best on held-out prompts.

| Alpha of the decoder, on held-out prompts at temperature {settings["temperature"]} | |
|---|---|
| Before, as given | {result.alpha_before:.3f} |
| After | {result.alpha_after:.3f} |

Give this folder to specjax as `--draft`, or {use}

| Setting | Value |
|---|---|
{listed}
"""
    write_text(folder / "README.md", card)
