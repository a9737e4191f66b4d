"""Mistral: Llama with a sliding window on every layer, or on none. Mixtral adds experts."""

import functools
from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names
from specjax.models.families.family import Fields
from specjax.models.families.mixtures import read_experts, with_experts

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_MIXTRAL = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
_EXPERT = "block_sparse_moe.experts.{}"
_NAMES = names.LLAMA | {
    "mixture.router": "block_sparse_moe.gate.weight",
    "mixture.experts_up": f"{_EXPERT}.w1.weight {_EXPERT}.w3.weight",
    "mixture.experts_down": f"{_EXPERT}.w2.weight",
}


def read_config(fields: Fields) -> Config:
    fields = fields.with_defaults(_DEFAULTS)
    config = llama.read_body(fields)
    window = fields.window("sliding_window")
    return replace(config, windows=llama.read_windows(fields, window, lambda _: window is not None))


def read_mixtral(fields: Fields) -> Config:
    fields = fields.with_defaults(_MIXTRAL)
    return with_experts(read_config(fields), read_experts(fields, "intermediate_size"))


FAMILY = llama.FAMILY._replace(config=read_config)
MIXTRAL = FAMILY._replace(
    config=read_mixtral, sources=functools.partial(names.sources, names=_NAMES)
)
