"""Gemma 2 and 3: a norm on each side of a block, and windows on most layers."""

from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names
from specjax.models.families.family import TANH_GELUS, Fields, Source
from specjax.models.families.rotary import read_both_rotaries

_SHARED = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA_2 = {"vocab_size": 256000, "max_position_embeddings": 8192}
_CAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA_3 = {"vocab_size": 262208, "max_position_embeddings": 131072}
NAMES = names.LLAMA | {
    "attention_post_norm": "post_attention_layernorm.weight",
    "mlp_norm": "pre_feedforward_layernorm.weight",
    "mlp_post_norm": "post_feedforward_layernorm.weight",
}


def read_gemma2(fields: Fields) -> Config:
    fields = fields.with_defaults(_SHARED | _GEMMA_2 | _CAPS)
    cap = fields.optional(fields.number, "attn_logit_softcapping")
    return replace(_read(fields, period=2), attention_cap=cap)


def read_gemma3(fields: Fields) -> Config:
    fields = fields.with_defaults(_SHARED | _GEMMA_3)
    fields.choice("attn_logit_softcapping", None)
    body = fields.updated({"rope_scaling": None, "rope_parameters": None})
    config = _read(body, period=fields.count("sliding_window_pattern", 6))
    thetas = fields.get("rope_theta", 1e6), fields.get("rope_local_base_freq", 1e4)
    full, local = read_both_rotaries(fields, config.head_size, *thetas)
    return replace(config, qk_norm=True, rotary=full, window_rotary=local)


def _read(fields: Fields, period: int) -> Config:
    fields.choice("hidden_activation", *TANH_GELUS)
    fields.choice("use_bidirectional_attention", False)
    config = llama.read_body(fields.updated({"hidden_act": None}))
    # With its window off, a layer of Gemma 3 still has the rotary embedding of its type.
    window = fields.window("sliding_window") or config.context_length
    bias = fields.flag("attention_bias", False)
    return replace(
        config,
        activation="geglu",
        qkv_bias=bias,
        output_bias=bias,
        post_norms=True,
        embedding_scale=config.width**0.5,
        attention_scale=fields.number("query_pre_attn_scalar") ** -0.5,
        logit_cap=fields.optional(fields.number, "final_logit_softcapping"),
        windows=llama.read_windows(fields, window, lambda i: (i + 1) % period > 0),
    )


def sources(config: Config) -> dict[str, Source]:
    return names.from_one(names.sources(config, NAMES))


GEMMA_2 = llama.FAMILY._replace(
    config=read_gemma2, sources=sources, layer_fields=llama.typed_layer_fields
)
GEMMA_3 = GEMMA_2._replace(config=read_gemma3)
