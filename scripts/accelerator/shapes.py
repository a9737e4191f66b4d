"""Random weights in the shapes of real models."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from specjax import ops
from specjax.errors import OptionError
from specjax.mesh import shardings
from specjax.models import Head, Pretrained
from specjax.models.families import FAMILIES, Fields, blocks
from specjax.models.loading import Storage
from specjax.models.model import Description

_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
_SHAPES = {
    "Llama-3.1-70B": ("llama", 128256, 8192, 28672, 80, 64, 8, 128, False),
    "Llama-3.1-8B": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
    "Llama-3.2-1B": ("llama", 128256, 2048, 8192, 16, 32, 8, 64, True),
    "Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False),
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "Qwen3-30B-A3B": ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, False),
    "Qwen3.5-9B": ("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 256, False),
    "Qwen3.5-0.8B": ("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, True),
    "tiny target": ("llama", 1024, 256, 768, 3, 4, 2, 64, False),
    "tiny draft": ("llama", 1024, 64, 192, 1, 4, 2, 16, True),
    "tiny window": ("mistral", 1024, 256, 768, 2, 4, 2, 64, False),
    "tiny experts": ("qwen3_moe", 1024, 256, 768, 2, 4, 2, 64, False),
    "tiny hybrid": ("qwen3_5_text", 1024, 256, 768, 2, 4, 2, 64, False),
}
_OTHER_FIELDS = {
    "tiny window": {"sliding_window": 200},
    "tiny experts": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "tiny hybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}
_DSPARK = {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", "num_hidden_layers": 5}
_DSPARK |= {"block_size": 7, "mask_token_id": 0, "markov_rank": 256}
PAIRS = {
    "llama": ("Llama-3.1-8B", "Llama-3.2-1B"),
    "qwen": ("Qwen3-8B", "Qwen3-0.6B"),
    "llama-70b": ("Llama-3.1-70B", "Llama-3.2-1B"),
    "experts": ("Qwen3-30B-A3B", "Qwen3-0.6B"),
    "hybrid": ("Qwen3.5-9B", "Qwen3.5-0.8B"),
    "tiny": ("tiny target", "tiny draft"),
}


def pair_named(name: str) -> tuple[str, str]:
    if name not in PAIRS:
        raise OptionError(f"--pair is one of {', '.join(PAIRS)}, not {name}.")
    return PAIRS[name]


def fields(name: str) -> dict:
    """As config.json has them."""
    sizes = dict(zip(_KEYS, _SHAPES[name], strict=True)) | {"max_position_embeddings": 32768}
    return sizes | _OTHER_FIELDS.get(name, {})


def random_model(name: str, storage: Storage, layers: int | None = None) -> Pretrained:
    """Made on the devices, each shard where it belongs."""
    values, layout = fields(name), storage.layout
    values["num_hidden_layers"] = layers or values["num_hidden_layers"]
    family = FAMILIES[values["model_type"]]
    config = family.config(Fields(values, name))
    description = Description(name, config, None, (), ())
    if layout:
        layout.check(config, name)
    weights = {}
    for seed, tensor in enumerate(family.all_sources(config)):
        rows, *inputs = config.weight_shape(tensor.split(".")[-2])
        shape = len(layout.order(config, tensor, rows)) if layout else rows, *inputs
        how = shape, storage.dtype, storage.format_of(tensor)
        specs = layout and layout.specs(tensor, _random.eval_shape(0, *how, None))
        places = layout and shardings(layout.mesh, specs)
        weights[tensor] = _random(seed, *how, places)
    model = Pretrained.build(description, weights, "jax", storage.dtype, storage.quantize)
    attention = storage.fused_attention(description, storage.dtype)
    return replace(model, placement=storage.placement, attention=attention)


def random_block(target: str, storage: Storage, layers: int | None = None) -> Head:
    """A DSpark for a target of this name, in the shape of those that DeepSpec publishes."""
    values = fields(target)
    depth = layers or values["num_hidden_layers"]
    values |= _DSPARK | {"num_hidden_layers": min(depth, _DSPARK["num_hidden_layers"])}
    values["target_layer_ids"] = np.linspace(-1, depth - 2, 5).astype(int).tolist()
    config = blocks.DEEPSPEC.config(Fields(values, target))
    description, weights = Description(f"a DSpark for {target}", config, None, (), ()), {}
    for seed, name in enumerate(blocks.DEEPSPEC.sources(config)):
        shape = config.weight_shape(name.split(".")[-2])
        weights[name] = _random(seed, shape, storage.dtype, storage.format_of(name), None)
    weights["confidence.weight"] /= config.width  # or it would be sure of all or of nothing
    held = "jax", storage.dtype, storage.quantize
    attention = storage.fused_attention(description, storage.dtype)
    tokens = jnp.arange(config.vocab_size, dtype=jnp.int32)
    return Head(weights, description, *held, attention=attention, tokens=tokens)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _random(seed, shape, dtype, kind, places) -> ops.Weight:
    weight = jnp.ones(shape, jnp.float32)
    if len(shape) == 2:
        weight = jax.random.uniform(jax.random.key(seed), shape, dtype, -0.03, 0.03)
        weight = kind.pack(weight) if kind else weight
    return jax.lax.with_sharding_constraint(weight, places) if places else weight
