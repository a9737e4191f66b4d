"""EAGLE-3 heads, as the `speculators` package and SpecForge store them."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from specjax.models.config import Config, RotaryTable
from specjax.models.families import llama, speculators
from specjax.models.families.family import Family, Fields, Source
from specjax.models.families.speculators import LAYER, read_features, read_sizes
from specjax.models.families.unknown import refuse_unknown
from specjax.models.heads.eagle import EagleConfig

_EMBEDDING = "embed_tokens.weight"
_FEATURES = "eagle_aux_hidden_state_layer_ids"

_ARCHITECTURES = "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"

_HEAD = "draft_vocab_size target_hidden_size fc_norm norm_output"
_SPECULATORS = f"{_FEATURES} norm_before_residual norm_before_fc embed_requires_grad"


def recognise(fields: Fields) -> Family | None:
    if fields.get("speculators_model_type") is not None:
        return SPECULATORS
    named = fields.get("architectures") in ([name] for name in _ARCHITECTURES)
    return SPECFORGE if named or fields.get("draft_vocab_size") is not None else None


def _read_speculators(fields: Fields) -> EagleConfig:
    fields.choice("speculators_model_type", *speculators.KINDS)
    layer = speculators.layer_section(fields, _HEAD, _SPECULATORS)
    body, qk_norm = _read_layer(layer), layer.get("model_type", "qwen3") == "qwen3"
    window = layer.window("sliding_window")
    bias = layer.flag("attention_bias", False)
    windows = llama.read_windows(layer, window, lambda _: False)
    body = replace(body, qk_norm=qk_norm, qkv_bias=bias, output_bias=bias, windows=windows)
    each, joint = fields.flag("fc_norm", False), fields.flag("norm_before_fc", False)
    if each and joint:
        fields.refuse("fc_norm", "it excludes norm_before_fc")
    return EagleConfig(
        **vars(body) | read_sizes(fields, body) | speculators.read_origin(fields),
        features=read_features(fields, _FEATURES, offset=0),
        feature_norm="each" if each else "joint" if joint else None,
        normed_residual=fields.flag("norm_before_residual", False),
        normed_output=fields.flag("norm_output", False),
    )


def _read_specforge(fields: Fields) -> EagleConfig:
    """SpecForge numbers features by the layer that they leave, and has no bias or window."""
    if fields.get("architectures"):
        fields.choice("architectures", *([name] for name in (*_ARCHITECTURES, "LlamaForCausalLM")))
    refuse_unknown(fields, _HEAD, LAYER, "eagle_config")
    refuse_unknown(own := fields.inner("eagle_config"), _FEATURES, "use_aux_hidden_state")
    own.choice("use_aux_hidden_state", True)
    for absent in "attention_bias", "mlp_bias":
        fields.choice(absent, False)
    body = _read_layer(fields)
    window = fields.flag("use_sliding_window", False) and fields.window("sliding_window")
    if window and window < body.context_length:
        fields.refuse("use_sliding_window", "a SpecForge head can have no window")
    return EagleConfig(
        **vars(body) | read_sizes(fields, body),
        features=read_features(own, _FEATURES, offset=1),
        feature_norm="each" if fields.flag("fc_norm", False) else None,
        normed_output=fields.flag("norm_output", False),
    )


def _read_layer(fields: Fields) -> Config:
    fields.choice("num_hidden_layers", 1)
    if isinstance((config := llama.read_config(fields)).rotary, RotaryTable):
        section = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
        fields.refuse(section, "a head's rope_type must be default, linear or llama3")
    return replace(config, tied=False)


def _sources(layer: str, config: Config) -> dict[str, Source]:
    assert isinstance(config, EagleConfig)
    width, count, each = config.width, config.feature_count, config.target_width
    table = {
        "fc.weight": Source({"fc.weight": (width, count * each)}),
        "state_norm.weight": Source({f"{layer}.hidden_norm.weight": (width,)}),
        "head.weight": Source({"lm_head.weight": (config.draft_vocab, width)}),
    }
    for name, source in llama.sources(config).items():
        twice = name.endswith("qkv.weight")  # it reads the embedding, and then the state
        parts = {n: (s[0], 2 * width) if twice else s for n, s in source.parts.items()}
        table[name] = Source({n.replace("layers.0", layer): s for n, s in parts.items()})
    norms: dict[str, dict[str, tuple[int, ...]]] = {
        "joint": {"input_norm.weight": (count * each,)},
        "each": {f"fc_norm.{i}.weight": (each,) for i in range(count)},
    }
    if config.feature_norm:
        table["feature_norm.weight"] = Source(norms[config.feature_norm])
    if not config.own_embedding:
        del table["embedding.weight"]
    return table


def _find_embedding(config: Config, stored: Collection[str]) -> Config:
    assert isinstance(config, EagleConfig)
    return replace(config, own_embedding=_EMBEDDING in stored)


def speculators_fields(config: EagleConfig, architectures: object, slots: int) -> dict[str, Any]:
    """The config.json that reads back as this config."""
    return speculators.shared_fields(config, "eagle3", architectures, slots) | {
        _FEATURES: config.features,
        "fc_norm": config.feature_norm == "each",
        "norm_before_fc": config.feature_norm == "joint",
        "norm_before_residual": config.normed_residual,
        "norm_output": config.normed_output,
    }


SPECULATORS = llama.FAMILY._replace(
    config=_read_speculators,
    sources=functools.partial(_sources, "layers.0"),
    body="",
    unused=speculators.UNUSED,
    from_tensors=_find_embedding,
)
SPECFORGE = SPECULATORS._replace(
    config=_read_specforge, sources=functools.partial(_sources, "midlayer")
)
