"""An adapter for each family: how to read its config, and where it keeps each tensor."""

from specjax.models.families import gpt2, llama
from specjax.models.families.family import Family, Fields, Source

FAMILIES: dict[str, Family] = {"gpt2": gpt2.FAMILY, "llama": llama.FAMILY}

__all__ = ["FAMILIES", "Family", "Fields", "Source"]
