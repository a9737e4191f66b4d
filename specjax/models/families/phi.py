"""Phi-3 and Phi-4: Llama with its projections already stacked, and perhaps partly rotated."""

import functools
from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names
from specjax.models.families.family import Fields

_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"original_max_position_embeddings": 4096}
_NAMES = names.LLAMA | {"qkv": "self_attn.qkv_proj.weight", "up": "mlp.gate_up_proj.weight"}


def read_config(fields: Fields) -> Config:
    fields, scaling = fields.with_defaults(_DEFAULTS), fields.section("rope_scaling")
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # LongRoPE's first names
        fields = fields.updated({"rope_scaling": scaling | {"rope_type": "longrope"}})
    window = fields.window("sliding_window")
    windows = llama.read_windows(fields, window, lambda _: window is not None)
    return replace(llama.read_body(fields, rotates_part=True), windows=windows)


FAMILY = llama.FAMILY._replace(
    config=read_config, sources=functools.partial(names.sources, names=_NAMES)
)
