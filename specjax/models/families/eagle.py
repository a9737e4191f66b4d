"""EAGLE-3 heads, as the `speculators` package and SpecForge store them."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from specjax.models.config import TARGET_FINGERPRINT, Config, RotaryTable
from specjax.models.families import llama
from specjax.models.families.family import MOST_LAYERS, Family, Fields, Source, whole
from specjax.models.families.unknown import refuse_unknown
from specjax.models.heads.eagle import EagleConfig

_EMBEDDING = "embed_tokens.weight"
_FEATURES = "eagle_aux_hidden_state_layer_ids"

_ARCHITECTURES = "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"

_LAYER = """vocab_size max_position_embeddings hidden_size intermediate_size num_hidden_layers
    num_attention_heads num_key_value_heads head_dim hidden_act rms_norm_eps attention_bias mlp_bias
    rope_theta rope_scaling rope_parameters rope_interleaved partial_rotary_factor sliding_window
    use_sliding_window layer_types max_window_layers"""
_HEAD = "draft_vocab_size target_hidden_size fc_norm norm_output"
_SPECULATORS = f"""speculators_model_type speculators_version speculators_config {_FEATURES}
    transformer_layer_config norm_before_residual norm_before_fc embed_requires_grad
    {TARGET_FINGERPRINT}"""


def recognise(fields: Fields) -> Family | None:
    if fields.get("speculators_model_type") is not None:
        return SPECULATORS
    named = fields.get("architectures") in ([name] for name in _ARCHITECTURES)
    return SPECFORGE if named or fields.get("draft_vocab_size") is not None else None


def _read_speculators(fields: Fields) -> EagleConfig:
    fields.choice("speculators_model_type", "eagle3")
    layer = fields.inner("transformer_layer_config")
    repeated = [name for name in _LAYER.split() if fields.get(name) == layer.get(name)]
    refuse_unknown(fields, _HEAD, _SPECULATORS, *repeated)
    refuse_unknown(layer, _LAYER)
    if qk_norm := layer.choice("model_type", "qwen3", "llama") == "qwen3":
        layer = layer.with_defaults({"head_dim": 128})
    body = _read_layer(layer)
    window = layer.window("sliding_window")
    bias = layer.flag("attention_bias", False)
    windows = llama.read_windows(layer, window, lambda _: False)
    body = replace(body, qk_norm=qk_norm, qkv_bias=bias, output_bias=bias, windows=windows)
    each, joint = fields.flag("fc_norm", False), fields.flag("norm_before_fc", False)
    if each and joint:
        fields.refuse("fc_norm", "it excludes norm_before_fc")
    verifier = fields.inner("speculators_config").inner("verifier")
    return EagleConfig(
        **vars(body) | _read_sizes(fields, body),
        features=_read_features(fields, offset=0),
        feature_norm="each" if each else "joint" if joint else None,
        normed_residual=fields.flag("norm_before_residual", False),
        normed_output=fields.flag("norm_output", False),
        made_for=verifier.optional(verifier.text, "name_or_path"),
        target_fingerprint=fields.optional(fields.text, TARGET_FINGERPRINT),
    )


def _read_specforge(fields: Fields) -> EagleConfig:
    """SpecForge numbers features by the layer that they leave, and has no bias or window."""
    if fields.get("architectures"):
        fields.choice("architectures", *([name] for name in (*_ARCHITECTURES, "LlamaForCausalLM")))
    refuse_unknown(fields, _HEAD, _LAYER, "eagle_config")
    refuse_unknown(own := fields.inner("eagle_config"), _FEATURES, "use_aux_hidden_state")
    own.choice("use_aux_hidden_state", True)
    for absent in "attention_bias", "mlp_bias":
        fields.choice(absent, False)
    body = _read_layer(fields)
    window = fields.flag("use_sliding_window", False) and fields.window("sliding_window")
    if window and window < body.context_length:
        fields.refuse("use_sliding_window", "a SpecForge head can have no window")
    return EagleConfig(
        **vars(body) | _read_sizes(fields, body),
        features=_read_features(own, offset=1),
        feature_norm="each" if fields.flag("fc_norm", False) else None,
        normed_output=fields.flag("norm_output", False),
    )


def _read_layer(fields: Fields) -> Config:
    fields.choice("num_hidden_layers", 1)
    if isinstance((config := llama.read_config(fields)).rotary, RotaryTable):
        section = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
        fields.refuse(section, "a head's rope_type must be default, linear or llama3")
    return replace(config, tied=False)


def _read_sizes(fields: Fields, body: Config) -> dict[str, Any]:
    if (drafted := fields.count("draft_vocab_size", body.vocab_size)) > body.vocab_size:
        fields.refuse("draft_vocab_size", f"the whole vocabulary is only {body.vocab_size}")
    return {"draft_vocab": drafted, "target_width": fields.count("target_hidden_size", body.width)}


def _read_features(fields: Fields, offset: int) -> tuple[int, ...] | None:
    if (ids := fields.get(_FEATURES, [])) == []:
        return None
    layers = range(MOST_LAYERS + 1)
    if not isinstance(ids, list) or ids[MOST_LAYERS:] or not all(whole(i) in layers for i in ids):
        fields.refuse(_FEATURES, "it must list layers of the target")
    return tuple(int(i) + offset for i in ids)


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
    layer = llama.body_fields(config) | {"model_type": "qwen3" if config.qk_norm else "llama"}
    layer |= {"attention_bias": config.qkv_bias} | ({"mlp_bias": True} if config.mlp_bias else {})
    if window := config.window(0):
        layer |= llama.typed_layer_fields(config)
        layer |= {"sliding_window": window, "use_sliding_window": True}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": slots}],
            "verifier": {"name_or_path": config.made_for, "architectures": architectures},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": config.draft_vocab,
        "target_hidden_size": config.target_width,
        _FEATURES: config.features,
        "fc_norm": config.feature_norm == "each",
        "norm_before_fc": config.feature_norm == "joint",
        "norm_before_residual": config.normed_residual,
        "norm_output": config.normed_output,
        TARGET_FINGERPRINT: config.target_fingerprint,
    }


SPECULATORS = llama.FAMILY._replace(
    config=_read_speculators,
    sources=functools.partial(_sources, "layers.0"),
    body="",
    unused=r"d2t|t2d|verifier_(lm_head|norm)\.weight|.*rotary_emb\.inv_freq",
    from_tensors=_find_embedding,
)
SPECFORGE = SPECULATORS._replace(
    config=_read_specforge, sources=functools.partial(_sources, "midlayer")
)
