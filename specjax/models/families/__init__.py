"""For each family of checkpoints: how to read its config, and where it keeps each tensor."""

from pathlib import Path

from specjax.files import read_json
from specjax.models.families import (
    blocks,
    eagle,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    mtp,
    multimodal,
    olmo,
    phi,
    qwen,
    qwen3_5,
    smollm3,
)
from specjax.models.families.family import Family, Fields, Source

FAMILIES: dict[str, Family] = {
    "gemma2": gemma.GEMMA_2,
    "gemma3_text": gemma.GEMMA_3,
    "gemma4_text": gemma4.FAMILY,
    "gpt2": gpt2.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granite": granite.DENSE,
    "granitemoe": granite.MIXTURE,
    "granitemoeshared": granite.MIXTURE,
    "lfm2": lfm2.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "mixtral": mistral.MIXTRAL,
    "olmo2": olmo.OLMO_2,
    "olmo3": olmo.OLMO_3,
    "phi3": phi.FAMILY,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen3_5.MIXTURE,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_moe": qwen.MIXTURE,
    "smollm3": smollm3.FAMILY,
}

HEAD_FORMATS = blocks.recognise, eagle.recognise, mtp.recognise, gemma4.recognise
"""Each gives the family of a config that is its kind of head, and None for any other."""


def read_fields(folder: Path, origin: str) -> tuple[Fields, Family]:
    """A checkpoint's config and its family. For a multimodal one, the text model's config."""
    fields = Fields(read_json(folder / "config.json"), origin)
    for recognise in HEAD_FORMATS:
        if head := recognise(fields):
            return fields, head
    known = sorted([*FAMILIES, *multimodal.TEXT_MODELS])
    if (kind := fields.get("model_type")) not in known:
        fields.refuse("model_type", f"specjax supports the architectures {', '.join(known)}")
    if text := multimodal.TEXT_MODELS.get(kind):
        return multimodal.text_fields(fields, text), multimodal.within(FAMILIES[text.kind])
    return fields, FAMILIES[kind]
