"""From a table of a family's names to the source of each of the decoder's tensors."""

from collections.abc import Iterator, Mapping

from specjax.models.config import Config
from specjax.models.families.family import Source
from specjax.models.parts import DeltaNet

Names = Mapping[str, str]
"""For each module of a layer, the tensors that are stacked to make it, with spaces between.

`{}` stands for an expert's number. A bias is named as its weight is.
"""

LLAMA = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "q_norm": "self_attn.q_norm.weight",
    "k_norm": "self_attn.k_norm.weight",
    "qkv": "self_attn.q_proj.weight self_attn.k_proj.weight self_attn.v_proj.weight",
    "output": "self_attn.o_proj.weight",
    "up": "mlp.gate_proj.weight mlp.up_proj.weight",
    "down": "mlp.down_proj.weight",
}


def sources(config: Config, names: Names = LLAMA, norm: str = "norm.weight") -> dict[str, Source]:
    """`norm` is the name of the final norm."""
    table = {
        "embedding.weight": Source({"embed_tokens.weight": (config.vocab_size, config.width)}),
        "norm.weight": Source({norm: (config.width,)}),
    }
    biased = {"qkv": config.qkv_bias, "output": config.output_bias}
    biased |= {"up": config.mlp_bias, "down": config.mlp_bias}
    for index in range(config.layers):
        for module in _modules(config, index, names):
            ours, layer = f"layers.{index}.{module}", f"layers.{index}."
            parts = _parts(
                config.of_layer(index),
                module.split(".")[-1],
                [layer + x for x in names[module].split()],
            )
            table[f"{ours}.weight"] = Source(parts, flat=module.endswith("convolution"))
            if biased.get(module):
                rows = {x.removesuffix("weight") + "bias": shape[:1] for x, shape in parts.items()}
                table[f"{ours}.bias"] = Source(rows)
    return table


def from_one(table: dict[str, Source], *but: str) -> dict[str, Source]:
    """For norms that multiply by 1 + weight: 1 is added as each is read, `but` for those named."""
    return {
        name: source._replace(offset=1.0)
        if name.endswith("norm.weight") and name.split(".")[-2] not in but
        else source
        for name, source in table.items()
    }


def _modules(config: Config, index: int, names: Names) -> Iterator[str]:
    def within(module: str) -> Iterator[str]:
        return (name for name in names if name.startswith(f"{module}."))

    config, kind = config.of_layer(index), config.kind(index)
    yield from ("attention_norm", "mlp_norm") * config.pre_norms
    yield from ("attention_post_norm", "mlp_post_norm") * config.post_norms
    if kind.recurrent:
        yield from within("mixer")
    else:
        yield from ("q_norm", "k_norm")[: len(config.projections)] * config.qk_norm
        yield from ("sinks",) * config.sinks + ("qkv", "output")
    if (experts := kind.experts) and not experts.beside:
        own = ["router", "experts_up", "experts_down"] + ["up", "down"] * experts.shared
        yield from (f"mixture.{name}" for name in own + ["shared_gate"] * experts.shared_gate)
    else:
        yield from ("up", "down", *(within("side_mixture") if experts else ()))
    yield from within("own_embedding") if config.layer_embedding else ()
    yield from ("scalar",) * config.layer_scalars


def _parts(config: Config, module: str, names: list[str]) -> dict[str, tuple[int, ...]]:
    """The stored tensors of a module, with their shapes."""
    (rows, *inputs), mixer = config.weight_shape(module), config.recurrent
    if module == "convolution" and mixer:
        return {names[0]: (rows // mixer.taps, 1, mixer.taps)}
    if module in ("experts_up", "experts_down") and (experts := config.experts):
        if experts.stacked:
            return {names[0]: (experts.count, rows // experts.count, *inputs)}
        names = [name.format(expert) for expert in range(experts.count) for name in names]
    sizes, keys = [rows // len(names)] * len(names), config.kv_heads * config.head_size
    if module == "qkv" and names[1:]:
        names = names[: len(config.projections)]
        sizes = [rows - keys * len(names[1:]), *(keys for _ in names[1:])]
    if module == "expand" and isinstance(mixer, DeltaNet):
        sizes = [mixer.channels, mixer.value_width]
    return {name: (size, *inputs) for name, size in zip(names, sizes, strict=True)}
