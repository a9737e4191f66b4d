"""Gemma 4, whose layers differ in their heads and may borrow keys, and its assistant."""

from dataclasses import replace
from typing import Any

from specjax.models.config import Config
from specjax.models.families import gemma, llama, names
from specjax.models.families.family import MOST_HEADS, TANH_GELUS, Family, Fields, Source
from specjax.models.families.mixtures import read_experts
from specjax.models.families.rotary import FULL, SLIDING, read_rotary
from specjax.models.heads.assistant import AssistantConfig
from specjax.ops.panels import MAX_HEAD_SIZE

_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}
_DEFAULTS |= {"sliding_window": 512, "tie_word_embeddings": True}
_PERIOD = 6
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NAMES = gemma.NAMES | {
    "scalar": "layer_scalar",
    "own_embedding.embedding_gate": "per_layer_input_gate.weight",
    "own_embedding.embedding_out": "per_layer_projection.weight",
    "own_embedding.post_norm": "post_per_layer_input_norm.weight",
    "side_mixture.router_norm": "router.scale",
    "side_mixture.router": "router.proj.weight",
    "side_mixture.expert_scales": "router.per_expert_scale",
    "side_mixture.experts_norm": "pre_feedforward_layernorm_2.weight",
    "side_mixture.experts_up": "experts.gate_up_proj",
    "side_mixture.experts_down": "experts.down_proj",
    "side_mixture.dense_post_norm": "post_feedforward_layernorm_1.weight",
    "side_mixture.experts_post_norm": "post_feedforward_layernorm_2.weight",
}
_EMBEDDINGS = {
    "layer_inputs.layer_embedding": "embed_tokens_per_layer",
    "layer_inputs.layer_projection": "per_layer_model_projection",
    "layer_inputs.layer_norm": "per_layer_projection_norm",
}


def read_config(fields: Fields, borrows_all: bool = False) -> Config:
    fields = fields.with_defaults(_DEFAULTS)
    fields.choice("hidden_activation", *TANH_GELUS)
    fields.choice("use_bidirectional_attention", False, "vision")
    fields.choice("attention_bias", False)
    body = llama.read_body(fields.updated({"hidden_act": None, "rope_parameters": None}))
    window = fields.window("sliding_window") or body.context_length
    windows = llama.read_windows(fields, window, lambda i: (i + 1) % _PERIOD > 0)
    # As in transformers, the last layer has full attention whatever the config says.
    body = replace(body, windows=(*(windows or [None] * body.layers)[:-1], None))
    full, embedding = _full_heads(fields, body), fields.count("hidden_size_per_layer_input", 256, 0)
    if embedding:
        fields.choice("vocab_size_per_layer_input", body.vocab_size)
    ropes = fields.updated({"rope_parameters": fields.section("rope_parameters") or _ROPES})
    config = replace(
        body,
        activation="geglu",
        rotary=read_rotary(ropes, full["head_size"], FULL),
        window_rotary=read_rotary(ropes, body.head_size, SLIDING),
        qk_norm=True,
        value_norm=True,
        post_norms=True,
        layer_scalars=True,
        embedding_scale=body.width**0.5,
        attention_scale=1.0,
        logit_cap=fields.optional(fields.number, "final_logit_softcapping"),
        layer_embedding=embedding,
        overrides=_overrides(fields, body, full, borrows_all),
    )
    if not fields.flag("enable_moe_block", False):
        return config
    fields = fields.updated({"num_experts_per_tok": fields.count("top_k_experts")})
    experts = read_experts(fields, "moe_intermediate_size")
    return replace(config, experts=replace(experts, stacked=True, beside=True))


def _full_heads(fields: Fields, body: Config) -> dict[str, Any]:
    """The heads of the layers with full attention, which newer configs give for each layer."""
    own = {"head_dim": fields.get("global_head_dim", 512)}
    if is_one := fields.flag("attention_k_eq_v", False):
        own["num_key_value_heads"] = fields.get("num_global_key_value_heads")
    if "per_layer_config" in fields.values:
        listed = fields.inner("per_layer_config")
        each = {name.lstrip("0") or "0": listed.section(name) for name in listed.values}
        own = next(iter(each.values()), {})
        alike = {str(i): own for i in range(body.layers) if own and not body.window(i)}
        if each != alike or own.keys() - {"head_dim", "num_key_value_heads"}:
            fields.refuse(
                "per_layer_config", "it may give only one size of heads to full attention"
            )
    sizes = Fields(own, fields.origin)
    size = sizes.count("head_dim", body.head_size, most=MAX_HEAD_SIZE)
    kv_heads = sizes.count("num_key_value_heads", body.kv_heads, most=MOST_HEADS)
    if body.heads % kv_heads:
        sizes.refuse("num_key_value_heads", f"it must divide the {body.heads} attention heads")
    return {"head_size": size, "kv_heads": kv_heads, "projections": "qk" if is_one else "qkv"}


def _overrides(
    fields: Fields, body: Config, full: dict[str, Any], borrows_all: bool
) -> tuple[tuple[tuple[str, Any], ...], ...]:
    """A late layer borrows from the last one with its kind of attention that has its own keys."""
    borrowing = fields.count("num_kv_shared_layers", 0, least=0, most=body.layers)
    first = 0 if borrows_all else body.layers - borrowing
    lenders = {body.window(i): i for i in range(first)}
    wide = body.mlp_width * (1 + fields.flag("use_double_wide_mlp", False))

    def of_layer(i: int) -> dict[str, Any]:
        own = {} if (window := body.window(i)) else full
        if i < first:
            return own
        if window not in lenders and not borrows_all:
            fields.refuse("num_kv_shared_layers", f"no earlier layer has keys for layer {i}")
        return own | {"projections": "q", "lender": lenders.get(window), "mlp_width": wide}

    return tuple(tuple(of_layer(i).items()) for i in range(body.layers))


def sources(config: Config) -> dict[str, Source]:
    table = names.sources(config, _NAMES)
    for ours, theirs in _EMBEDDINGS.items() if config.layer_embedding else ():
        shape = config.weight_shape(ours.split(".")[-1])
        table[f"{ours}.weight"] = Source({f"{theirs}.weight": shape})
    return table


def _surplus(config: Config) -> set[str]:
    """Some checkpoints keep the projections of the layers that borrow."""
    layers = [i for i in range(config.layers) if config.of_layer(i).projections == "q"]
    parts = "k_proj", "v_proj", "k_norm"
    return {f"layers.{i}.self_attn.{part}.weight" for i in layers for part in parts}


def _read_assistant(fields: Fields) -> AssistantConfig:
    text = fields.inner("text_config")
    for name in "hidden_size_per_layer_input", "enable_moe_block":
        text.choice(name, 0)
    body = read_config(text.updated({"hidden_size_per_layer_input": 0}), borrows_all=True)
    fields.choice("tie_word_embeddings", True)
    clusters = fields.count("num_centroids", 2048) * fields.flag("use_ordered_embeddings", False)
    if clusters and body.vocab_size % clusters:
        fields.refuse("num_centroids", f"it must divide the vocabulary of {body.vocab_size}")
    return AssistantConfig(
        **vars(replace(body, tied=True)),
        draft_vocab=body.vocab_size,
        target_width=fields.count("backbone_hidden_size", 1536),
        features=None,
        clusters=clusters,
        chosen_clusters=min(clusters, fields.count("centroid_intermediate_top_k", 32)),
    )


def _assistant_sources(config: Config) -> dict[str, Source]:
    assert isinstance(config, AssistantConfig)
    own = {name: f"{name}.weight" for name in ("pre_projection", "post_projection")}
    if config.clusters:
        own["centroids"] = "masked_embedding.centroids.weight"
        own["token_ordering"] = "masked_embedding.token_ordering"
    return sources(config) | {
        f"{ours}.weight": Source({theirs: config.weight_shape(ours)}, ids=ours == "token_ordering")
        for ours, theirs in own.items()
    }


def recognise(fields: Fields) -> Family | None:
    return ASSISTANT if fields.get("model_type") == "gemma4_assistant" else None


FAMILY = llama.FAMILY._replace(config=read_config, sources=sources, surplus=_surplus)
ASSISTANT = FAMILY._replace(config=_read_assistant, sources=_assistant_sources)
