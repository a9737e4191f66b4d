"""What the configs of all kinds of head share in the `speculators` package's format."""

from typing import Any

from specjax.models.config import TARGET_FINGERPRINT, Config, HeadConfig
from specjax.models.families import llama
from specjax.models.families.family import MOST_LAYERS, Fields, whole
from specjax.models.families.unknown import refuse_unknown

KINDS = {
    "eagle3": "Eagle3DraftModel",
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
    "dflash2": "DFlash2DraftModel",
}
"""From each `speculators_model_type` that specjax reads to that package's class."""

LAYER = """vocab_size max_position_embeddings hidden_size intermediate_size num_hidden_layers
    num_attention_heads num_key_value_heads head_dim hidden_act rms_norm_eps attention_bias mlp_bias
    rope_theta rope_scaling rope_parameters rope_interleaved partial_rotary_factor sliding_window
    use_sliding_window layer_types max_window_layers"""
"""The fields that describe a head's own layers, in any package's format."""

UNUSED = r"d2t|t2d|verifier_(lm_head|norm)\.weight|.*rotary_emb\.inv_freq"
"""A pattern for the tensors that are no weights of the head's."""

_SHARED = f"""speculators_model_type speculators_version speculators_config transformer_layer_config
    {TARGET_FINGERPRINT}"""


def layer_section(fields: Fields, *known: str) -> Fields:
    """The fields of the head's layers. All the others must be shared by every kind, or `known`."""
    layer = fields.inner("transformer_layer_config")
    repeated = [name for name in LAYER.split() if fields.get(name) == layer.get(name)]
    refuse_unknown(fields, _SHARED, *known, *repeated)
    refuse_unknown(layer, LAYER)
    is_qwen = layer.choice("model_type", "qwen3", "llama") == "qwen3"
    return layer.with_defaults({"head_dim": 128}) if is_qwen else layer


def read_origin(fields: Fields) -> dict[str, Any]:
    verifier = fields.inner("speculators_config").inner("verifier")
    return {
        "made_for": verifier.optional(verifier.text, "name_or_path"),
        "target_fingerprint": fields.optional(fields.text, TARGET_FINGERPRINT),
    }


def read_sizes(fields: Fields, body: Config) -> dict[str, Any]:
    if (drafted := fields.count("draft_vocab_size", body.vocab_size)) > body.vocab_size:
        fields.refuse("draft_vocab_size", f"the whole vocabulary is only {body.vocab_size}")
    return {"draft_vocab": drafted, "target_width": fields.count("target_hidden_size", body.width)}


def read_features(fields: Fields, name: str, offset: int) -> tuple[int, ...] | None:
    """The target's states that a field lists. Its number for the embedding is -`offset`."""
    if (ids := fields.get(name, [])) == []:
        return None
    layers = range(-offset, MOST_LAYERS + 1)
    if not isinstance(ids, list) or ids[MOST_LAYERS:] or not all(whole(i) in layers for i in ids):
        fields.refuse(name, "it must list layers of the target")
    return tuple(int(i) + offset for i in ids)


def shared_fields(
    config: HeadConfig, kind: str, architectures: object, slots: int
) -> dict[str, Any]:
    """Those fields of config.json that every kind has. `architectures` are the target's."""
    layer = llama.body_fields(config) | {"model_type": "qwen3" if config.qk_norm else "llama"}
    layer |= {"attention_bias": config.qkv_bias} | ({"mlp_bias": True} if config.mlp_bias else {})
    if window := next(filter(None, config.windows), None):
        layer |= llama.typed_layer_fields(config)
        layer |= {"sliding_window": window, "use_sliding_window": True}
    return {
        "architectures": [KINDS[kind]],
        "speculators_model_type": kind,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": slots}],
            "verifier": {"name_or_path": config.made_for, "architectures": architectures},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": config.draft_vocab,
        "target_hidden_size": config.target_width,
        TARGET_FINGERPRINT: config.target_fingerprint,
    }
