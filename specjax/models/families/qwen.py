"""Qwen2 and 2.5, which bias queries, keys and values, and Qwen3, which norms the first two."""

from collections.abc import Collection
from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names
from specjax.models.families.family import Fields
from specjax.models.families.mixtures import read_experts, with_experts

_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_MIXTURE = {"num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8}
_MIXTURE |= {"moe_intermediate_size": 768, "intermediate_size": 6144}
_NAMES = names.LLAMA | {
    "mixture.router": "mlp.gate.weight",
    "mixture.experts_up": "mlp.experts.{}.gate_proj.weight mlp.experts.{}.up_proj.weight",
    "mixture.experts_down": "mlp.experts.{}.down_proj.weight",
    "mixture.up": "mlp.shared_expert.gate_proj.weight mlp.shared_expert.up_proj.weight",
    "mixture.down": "mlp.shared_expert.down_proj.weight",
    "mixture.shared_gate": "mlp.shared_expert_gate.weight",
}
_STACKED = {
    "mixture.experts_up": "mlp.experts.gate_up_proj",
    "mixture.experts_down": "mlp.experts.down_proj",
}


def read_qwen2(fields: Fields) -> Config:
    return replace(_read(fields), qkv_bias=True)


def read_qwen3(fields: Fields) -> Config:
    config = _read(fields.with_defaults({"head_dim": 128}))
    bias = fields.flag("attention_bias", False)
    return replace(config, qk_norm=True, qkv_bias=bias, output_bias=bias)


def read_mixture(fields: Fields) -> Config:
    """If it has a window at all, every layer does."""
    fields = fields.with_defaults(_MIXTURE | {"head_dim": None}).updated({"max_window_layers": 0})
    config, period = read_qwen3(fields), fields.count("decoder_sparse_step", 1)
    listed = fields.layers("mlp_only_layers")
    experts = replace(
        read_experts(fields, "moe_intermediate_size"),
        normalized=fields.flag("norm_topk_prob", False),
        dense_layers=tuple(i for i in range(config.layers) if i in listed or (i + 1) % period),
    )
    return with_experts(config, experts)


def names_of(config: Config) -> dict[str, str]:
    return _NAMES | _STACKED if config.experts and config.experts.stacked else _NAMES


def _with_layout(config: Config, stored: Collection[str]) -> Config:
    is_stacked = any(name.endswith(_STACKED["mixture.experts_up"]) for name in stored)
    return replace(config, experts=config.experts and replace(config.experts, stacked=is_stacked))


def _read(fields: Fields) -> Config:
    fields = fields.with_defaults(_DEFAULTS)
    slides = fields.flag("use_sliding_window", False)
    window = fields.window("sliding_window") if slides else None
    first = fields.count("max_window_layers", 28, least=0) if window else 0
    windows = llama.read_windows(fields, window, lambda i: window is not None and i >= first)
    return replace(llama.read_body(fields), windows=windows)


QWEN2 = llama.FAMILY._replace(config=read_qwen2, layer_fields=llama.typed_layer_fields)
QWEN3 = QWEN2._replace(config=read_qwen3)
MIXTURE = llama.FAMILY._replace(
    config=read_mixture,
    sources=lambda config: names.sources(config, names_of(config)),
    from_tensors=_with_layout,
)
