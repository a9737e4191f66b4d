"""LFM2 and 2.5: gated short convolutions in most layers, and attention in the others."""

import functools
from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names
from specjax.models.families.family import Fields
from specjax.models.parts import ShortConvolution

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6}
_NAMES = names.LLAMA | {
    "attention_norm": "operator_norm.weight",
    "mlp_norm": "ffn_norm.weight",
    "q_norm": "self_attn.q_layernorm.weight",
    "k_norm": "self_attn.k_layernorm.weight",
    "output": "self_attn.out_proj.weight",
    "up": "feed_forward.w1.weight feed_forward.w3.weight",
    "down": "feed_forward.w2.weight",
    "mixer.expand": "conv.in_proj.weight",
    "mixer.convolution": "conv.conv.weight",
    "mixer.contract": "conv.out_proj.weight",
}


def read_config(fields: Fields) -> Config:
    fields = fields.with_defaults(_DEFAULTS | {"block_ffn_dim_multiplier": 1})
    fields.choice("conv_bias", False)
    as_llama = {
        "intermediate_size": _mlp_width(fields),
        "rms_norm_eps": fields.number("norm_eps", 1e-5),
        "tie_word_embeddings": fields.flag(
            "tie_embedding", fields.flag("tie_word_embeddings", True)
        ),
    }
    attending = fields.optional(fields.layers, "full_attn_idxs")
    return replace(
        llama.read_body(fields.updated(as_llama)),
        qk_norm=True,
        recurrent=ShortConvolution(fields.count("conv_L_cache", 3, most=llama.MOST_TAPS)),
        recurrent_layers=llama.layers_of_type(
            fields, "conv", lambda i: attending is not None and i not in attending
        ),
    )


def _mlp_width(fields: Fields) -> int:
    """The stated width is that of a network with no gate, unless the adjustment is off."""
    width = fields.count("block_ff_dim" if fields.get("block_ff_dim") else "intermediate_size")
    if not fields.flag("block_auto_adjust_ff_dim", True):
        return width
    if (factor := fields.optional(fields.number, "block_ffn_dim_multiplier")) is None:
        return 2 * width // 3
    width = int(factor * (2 * width // 3))
    return width + -width % fields.count("block_multiple_of", 256)


FAMILY = llama.FAMILY._replace(
    config=read_config,
    sources=functools.partial(names.sources, names=_NAMES, norm="embedding_norm.weight"),
)
