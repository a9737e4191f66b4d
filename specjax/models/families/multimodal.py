"""The text model inside a checkpoint that also sees. Its other parts are not read."""

from typing import Any, NamedTuple

from specjax.models.families.family import Family, Fields


class TextModel(NamedTuple):
    """The `model_type` that it would have in a checkpoint of its own, and its class there."""

    kind: str
    architecture: str
    defaults: tuple[tuple[str, Any], ...] = ()


TEXT_MODELS = {
    "gemma3": TextModel("gemma3_text", "Gemma3ForCausalLM"),
    "gemma4": TextModel("gemma4_text", "Gemma4ForCausalLM"),
    "lfm2_vl": TextModel("lfm2", "Lfm2ForCausalLM"),
    "mistral3": TextModel("mistral", "MistralForCausalLM"),
    "qwen2_5_vl": TextModel("qwen2", "Qwen2ForCausalLM", (("rope_theta", 1e6),)),
    "qwen3_vl": TextModel("qwen3", "Qwen3ForCausalLM", (("rope_theta", 5e5),)),
    "qwen3_5": TextModel("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": TextModel("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
}

_OUTER = "eos_token_id", "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config"
"""The fields that the whole checkpoint's config decides, where it has them."""
_OTHER_PARTS = (
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\..*"
)


def text_fields(fields: Fields, text: TextModel) -> Fields:
    """The config of the text model alone. An older one has no section for it."""
    inner = Fields(fields.section("text_config") or fields.values, fields.origin)
    kind = fields.get("model_type")
    inner.choice("model_type", text.kind, kind, f"{kind}_text")
    own = {name: fields.get(name) for name in _OUTER if fields.get(name) is not None}
    own |= {"model_type": text.kind, "architectures": [text.architecture]}
    for name in "rope_scaling", "rope_parameters":
        if section := inner.section(name):
            own[name] = _for_text(section)
    return inner.with_defaults(dict(text.defaults)).updated(own)


def _for_text(rope: dict[str, Any]) -> dict[str, Any]:
    """Qwen's M-RoPE gives a token three positions. For text they are equal, and it is plain."""
    kept = {name: value for name, value in rope.items() if not name.startswith("mrope")}
    return {name: "default" if value == "mrope" else value for name, value in kept.items()}


def within(family: Family) -> Family:
    """A family whose tensors lie among those of other parts."""
    prefix = r"(model\.)?(language_model\.)?(model\.)?"
    return family._replace(prefix=prefix, unused=f"{family.unused}|{_OTHER_PARTS}")
