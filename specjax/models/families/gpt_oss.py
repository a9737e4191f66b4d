"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a window in turn."""

from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names
from specjax.models.families.family import Fields, Source
from specjax.models.families.mixtures import read_experts, with_experts
from specjax.ops.pointwise import CLAMP, STEEPNESS

_DEFAULTS: dict[str, float] = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_DEFAULTS |= {"sliding_window": 128, "rope_theta": 150000, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"num_local_experts": 128, "num_experts_per_tok": 4}
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}
_NAMES = names.LLAMA | {
    "sinks": "self_attn.sinks",
    "mixture.router": "mlp.router.weight",
    "mixture.experts_up": "mlp.experts.gate_up_proj",
    "mixture.experts_down": "mlp.experts.down_proj",
}


def read_config(fields: Fields) -> Config:
    fields = fields.with_defaults(_DEFAULTS)
    if not (fields.get("rope_scaling") or fields.get("rope_parameters")):
        fields = fields.updated({"rope_scaling": _YARN})
    fields.choice("swiglu_alpha", STEEPNESS)
    fields.choice("swiglu_limit", CLAMP)
    bias = fields.flag("attention_bias", True)
    config = replace(
        llama.read_body(fields),
        activation="clamped",
        qkv_bias=bias,
        output_bias=bias,
        sinks=True,
        windows=llama.read_windows(fields, fields.window("sliding_window"), lambda i: i % 2 == 0),
    )
    return with_experts(config, replace(read_experts(fields, "intermediate_size"), stacked=True))


def sources(config: Config) -> dict[str, Source]:
    """An expert's matrix is stored as [inputs, outputs]. It and the router have biases."""
    table = names.sources(config, _NAMES)
    for ours in [name for name in table if ".mixture." in name]:
        ((theirs, (*outputs, inputs)),) = table[ours].parts.items()
        bias = theirs.replace(".weight", ".bias") if "router" in ours else f"{theirs}_bias"
        table[ours.replace(".weight", ".bias")] = Source({bias: tuple(outputs)}, flat=True)
        if "experts" in ours:
            table[ours] = Source({theirs: (outputs[0], inputs, outputs[1])}, transposed=True)
    return table


FAMILY = llama.FAMILY._replace(config=read_config, sources=sources)
