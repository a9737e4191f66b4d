"""Qwen3.5 and later: Gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names, qwen
from specjax.models.families.family import MOST_HEADS, Fields, Source
from specjax.models.families.mixtures import read_experts, with_experts
from specjax.models.parts import DeltaNet

_DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
_MIXTURE = {"num_key_value_heads": 2, "num_local_experts": 256, "num_experts_per_tok": 8}
_MIXTURE |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_MIXER = {
    "mixer.expand": "linear_attn.in_proj_qkv.weight linear_attn.in_proj_z.weight",
    "mixer.rates": "linear_attn.in_proj_b.weight linear_attn.in_proj_a.weight",
    "mixer.convolution": "linear_attn.conv1d.weight",
    "mixer.log_decay": "linear_attn.A_log",
    "mixer.step_bias": "linear_attn.dt_bias",
    "mixer.head_norm": "linear_attn.norm.weight",
    "mixer.contract": "linear_attn.out_proj.weight",
}


def read_dense(fields: Fields) -> Config:
    fields = fields.with_defaults(_DEFAULTS | {"num_key_value_heads": 4})
    fields.choice("attn_output_gate", True)
    fields.choice("output_gate_type", "silu", "swish")
    mixer = DeltaNet(
        key_heads=fields.count("linear_num_key_heads", 16, most=MOST_HEADS),
        value_heads=fields.count("linear_num_value_heads", 32, most=MOST_HEADS),
        key_size=fields.count("linear_key_head_dim", 128),
        value_size=fields.count("linear_value_head_dim", 128),
        taps=fields.count("linear_conv_kernel_dim", 4, most=llama.MOST_TAPS),
    )
    if mixer.value_heads % mixer.key_heads:
        fields.refuse("linear_num_key_heads", f"it must divide the {mixer.value_heads} value heads")
    period, bias = fields.count("full_attention_interval", 4), fields.flag("attention_bias", False)
    return replace(
        llama.read_body(fields, rotates_part=True),
        qk_norm=True,
        attention_gate=True,
        qkv_bias=bias,
        output_bias=bias,
        recurrent=mixer,
        recurrent_layers=llama.layers_of_type(
            fields, "linear_attention", lambda i: (i + 1) % period > 0
        ),
    )


def read_mixture(fields: Fields) -> Config:
    fields = fields.with_defaults(_MIXTURE)
    experts = replace(read_experts(fields, "moe_intermediate_size"), shared_gate=True)
    shared = fields.count("shared_expert_intermediate_size")
    return with_experts(read_dense(fields.updated({"intermediate_size": shared})), experts, shared)


def sources(config: Config) -> dict[str, Source]:
    return names.from_one(names.sources(config, qwen.names_of(config) | _MIXER), "head_norm")


DENSE = qwen.MIXTURE._replace(
    config=read_dense, sources=sources, unused=rf"{llama.FAMILY.unused}|mtp\..*"
)
MIXTURE = DENSE._replace(config=read_mixture)
