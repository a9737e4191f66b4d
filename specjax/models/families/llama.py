"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from specjax.models.config import Config, RotaryTable
from specjax.models.families.family import MOST_HEADS, MOST_LAYERS, Family, Fields
from specjax.models.families.names import sources
from specjax.models.families.rotary import FULL, LAYER_TYPES, SLIDING, read_rotary
from specjax.ops.panels import MAX_HEAD_SIZE

MOST_TAPS = 16
"""The longest convolution. Published ones see 3 or 4 tokens."""


def read_config(fields: Fields) -> Config:
    bias, mlp_bias = fields.flag("attention_bias", False), fields.flag("mlp_bias", False)
    return replace(read_body(fields), qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)


def read_body(fields: Fields, rotates_part: bool = False) -> Config:
    """What Llama shares with its descendants. Only some heed `partial_rotary_factor`."""
    width, heads = fields.count("hidden_size"), fields.count("num_attention_heads", most=MOST_HEADS)
    kv_heads = fields.count("num_key_value_heads", heads)
    head_size = fields.count("head_dim", width // heads)
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_size % 2 or head_size > MAX_HEAD_SIZE:
        fields.refuse("head_dim", f"a head's size must be even and at most {MAX_HEAD_SIZE}")
    fields.choice("hidden_act", "silu", "swish")
    fields.choice("rope_interleaved", False)
    fields.choice("is_causal", True)
    rotary = read_rotary(fields, head_size, rotates_part=rotates_part)
    context = rotary.context if isinstance(rotary, RotaryTable) else None
    return Config(
        vocab_size=fields.count("vocab_size"),
        context_length=context or fields.positions("max_position_embeddings", 2048),
        width=width,
        mlp_width=fields.count("intermediate_size"),
        layers=fields.count("num_hidden_layers", most=MOST_LAYERS),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm="rms",
        epsilon=fields.number("rms_norm_eps", 1e-6),
        activation="swiglu",
        rotary=rotary,
        tied=fields.flag("tie_word_embeddings", False),
    )


def read_windows(
    fields: Fields, window: int | None, slides: Callable[[int], bool]
) -> tuple[int | None, ...]:
    """Each layer's window: by `layer_types`, or in an older config by the family's own rule."""
    layers = fields.count("num_hidden_layers", most=MOST_LAYERS)
    kinds = fields.get("layer_types") or [LAYER_TYPES[slides(i)] for i in range(layers)]
    if not isinstance(kinds, list) or any(kind not in LAYER_TYPES for kind in kinds):
        fields.refuse("layer_types", f"each of {layers} layers must be {' or '.join(LAYER_TYPES)}")
    if window is None or SLIDING not in kinds:
        return ()
    if len(kinds) != layers:
        fields.refuse("layer_types", f"it must have an entry for each of {layers} layers")
    return tuple(window if kind == SLIDING else None for kind in kinds)


def layers_of_type(fields: Fields, kind: str, usual: Callable[[int], bool]) -> tuple[int, ...]:
    """The layers of a `kind`, in a model whose others have full attention."""
    layers = range(fields.count("num_hidden_layers", most=MOST_LAYERS))
    kinds = fields.get("layer_types") or [kind if usual(i) else FULL for i in layers]
    is_whole = isinstance(kinds, list) and len(kinds) == len(layers)
    if not is_whole or any(each not in (kind, FULL) for each in kinds):
        fields.refuse("layer_types", f"each of {len(layers)} layers must be {kind} or {FULL}")
    return tuple(i for i in layers if kinds[i] == kind)


def typed_layer_fields(config: Config) -> dict[str, Any]:
    kinds = [LAYER_TYPES[config.window(i) is not None] for i in range(config.layers)]
    return {"num_hidden_layers": config.layers, "layer_types": kinds}


def body_fields(config: Config) -> dict[str, Any]:
    """The fields of config.json that `read_body` reads back as this config."""
    rotary = config.rotary
    assert rotary is not None
    scaling = {"rope_type": "llama3" if rotary.ramp else "linear", "factor": rotary.factor}
    if rotary.ramp:
        names = "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
        scaling = dict(zip(names, rotary.ramp, strict=True)) | scaling
    return {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context_length,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": config.epsilon,
        "rope_theta": rotary.theta,
        "rope_scaling": scaling if rotary.ramp or rotary.factor != 1 else None,
        "tie_word_embeddings": config.tied,
    }


FAMILY = Family(
    read_config,
    sources,
    prefix=r"model\.",
    body="model.",
    unused=r".*rotary_emb\.inv_freq",
    layer_fields=lambda config: {"num_hidden_layers": config.layers},
)
