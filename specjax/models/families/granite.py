"""Granite: Llama with four multipliers, and with or without experts."""

import functools
from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names
from specjax.models.families.family import Fields
from specjax.models.families.mixtures import read_experts, with_experts

_NAMES = names.LLAMA | {
    "mixture.router": "block_sparse_moe.router.layer.weight",
    "mixture.experts_up": "block_sparse_moe.input_linear.weight",
    "mixture.experts_down": "block_sparse_moe.output_linear.weight",
    "mixture.up": "shared_mlp.input_linear.weight",
    "mixture.down": "shared_mlp.output_linear.weight",
}


def read_dense(fields: Fields) -> Config:
    config = llama.read_config(fields)
    return replace(
        config,
        embedding_scale=fields.number("embedding_multiplier", 1),
        attention_scale=fields.number("attention_multiplier", 1),
        residual_scale=fields.number("residual_multiplier", 1),
        logit_scale=1 / fields.number("logits_scaling", 1),
    )


def read_mixture(fields: Fields) -> Config:
    fields = fields.with_defaults({"num_local_experts": 8, "num_experts_per_tok": 2})
    fields.choice("mlp_bias", False)
    experts = replace(read_experts(fields, "intermediate_size"), stacked=True)
    shared = fields.count("shared_intermediate_size", 0, least=0)
    return with_experts(read_dense(fields), experts, shared)


DENSE = llama.FAMILY._replace(config=read_dense)
MIXTURE = DENSE._replace(
    config=read_mixture, sources=functools.partial(names.sources, names=_NAMES)
)
