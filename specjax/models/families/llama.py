"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from specjax.models.config import Config, Rotary
from specjax.models.families.family import Family, Fields, Source
from specjax.ops.attention import MAX_HEAD_SIZE


def read_config(fields: Fields) -> Config:
    width, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_size = fields.count("head_dim", width // heads)
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_size % 2 or head_size > MAX_HEAD_SIZE:
        fields.refuse("head_dim", f"a head's size must be even and at most {MAX_HEAD_SIZE}")
    fields.choice("hidden_act", "silu", "swish")
    fields.choice("rope_interleaved", False)
    return Config(
        vocab_size=fields.count("vocab_size"),
        context_length=fields.count("max_position_embeddings", 2048),
        width=width,
        mlp_width=fields.count("intermediate_size"),
        layers=fields.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm="rms",
        epsilon=fields.number("rms_norm_eps", 1e-6),
        activation="swiglu",
        rotary=read_rotary(fields),
        tied=fields.flag("tie_word_embeddings", False),
        qkv_bias=fields.flag("attention_bias", False),
        output_bias=fields.flag("attention_bias", False),
        mlp_bias=fields.flag("mlp_bias", False),
    )


def read_rotary(fields: Fields) -> Rotary:
    """Older configs have `rope_theta` and `rope_scaling`; newer ones only `rope_parameters`."""
    section = fields.section("rope_parameters") | fields.section("rope_scaling")
    rope = Fields(fields.values | {"rope_type": section.get("type")} | section, fields.origin)
    kind = rope.choice("rope_type", "default", "linear", "llama3")
    rope.choice("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", 10000)
    if kind != "llama3":
        return Rotary(theta, rope.number("factor") if kind == "linear" else 1.0)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", "it must exceed low_freq_factor")
    context = rope.count("original_max_position_embeddings")
    return Rotary(theta, rope.number("factor"), (context, low, high))


def sources(config: Config) -> dict[str, Source]:
    width, mlp = config.width, config.mlp_width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    linears = {
        "qkv": (qkv, width, config.qkv_bias),
        "output": ({"self_attn.o_proj": width}, queries, config.output_bias),
        "up": ({"mlp.gate_proj": mlp, "mlp.up_proj": mlp}, width, config.mlp_bias),
        "down": ({"mlp.down_proj": width}, mlp, config.mlp_bias),
    }
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}

    table = {
        "embedding.weight": Source({"embed_tokens.weight": (config.vocab_size, width)}),
        "norm.weight": Source({"norm.weight": (width,)}),
    }
    for layer in (f"layers.{i}" for i in range(config.layers)):
        for ours, theirs in norms.items():
            table[f"{layer}.{ours}.weight"] = Source({f"{layer}.{theirs}.weight": (width,)})
        for ours, (parts, inputs, bias) in linears.items():
            table[f"{layer}.{ours}.weight"] = Source(
                {f"{layer}.{part}.weight": (outputs, inputs) for part, outputs in parts.items()}
            )
            if bias:
                table[f"{layer}.{ours}.bias"] = Source(
                    {f"{layer}.{part}.bias": (outputs,) for part, outputs in parts.items()}
                )
    return table


FAMILY = Family(
    read_config,
    sources,
    prefix="model.",
    buffers=("rotary_emb.inv_freq",),
    depth_field="num_hidden_layers",
)
