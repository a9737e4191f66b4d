"""The decoder-only transformer that every family runs on."""

from collections.abc import Mapping

import jax
from flax import nnx
from jaxtyping import Array, Bool, Float, PyTree

from specjax import ops
from specjax.models.config import Config
from specjax.ops.block import Block, Tokens
from specjax.ops.caches import LayerCache
from specjax.ops.definition import Attention
from specjax.ops.pointwise import Fused

Cache = tuple[LayerCache, ...]
"""For each layer, what `ops.empty_cache` makes."""
Weights = Mapping[str, ops.Weight]
States = Float[Array, "batch tokens width"]
Live = Bool[Array, "batch tokens"]
"""Which tokens are not padding."""
LayerOutput = tuple[States, LayerCache]


def _value(parameter: nnx.Param | None) -> PyTree:
    return None if parameter is None else parameter.get_value()


class Affine(nnx.Module):
    """A weight, and a bias if the checkpoint has one."""

    def __init__(self, weights: Weights, name: str) -> None:
        bias = weights.get(f"{name}.bias")
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.bias = None if bias is None else nnx.Param(bias)


class Norm(Affine):
    """A norm's parameters. The linear layer or the attention beside it applies the norm."""

    def operation(self, config: Config) -> ops.Norm:
        return ops.Norm(config.norm, config.epsilon, _value(self.weight), _value(self.bias))


class Linear(Affine):
    """A linear layer, or by `take` an embedding."""

    def __call__(self, x: Array, live: Live, fused: Fused) -> Array:
        return ops.linear(x, _value(self.weight), live, fused._replace(bias=_value(self.bias)))

    def take(self, ids: Tokens) -> States:
        return ops.take_rows(_value(self.weight), ids)


class Layer(nnx.Module):
    """Attention and then a feed-forward network, each behind a norm."""

    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        self.config, name = config, f"layers.{index}"
        # Layers differ in structure only by their window, and those alike are traced only once.
        self.first_alike = config.windows.index(config.window(index)) if config.windows else 0

        def optional_norm(present: bool, part: str) -> Norm | None:
            return Norm(weights, f"{name}.{part}") if present else None

        self.attention_norm = Norm(weights, f"{name}.attention_norm")
        self.qkv = Linear(weights, f"{name}.qkv")
        self.q_norm = optional_norm(config.qk_norm, "q_norm")
        self.k_norm = optional_norm(config.qk_norm, "k_norm")
        self.output = Linear(weights, f"{name}.output")
        self.attention_post_norm = optional_norm(config.post_norms, "attention_post_norm")
        self.mlp_norm = Norm(weights, f"{name}.mlp_norm")
        self.up = Linear(weights, f"{name}.up")
        self.down = Linear(weights, f"{name}.down")
        self.mlp_post_norm = optional_norm(config.post_norms, "mlp_post_norm")

    def __call__(self, x: States, block: Block, live: Live, cache: LayerCache) -> LayerOutput:
        qkv = self.qkv(x, live, Fused(before=self._norm(self.attention_norm)))
        return self.finish(x, qkv, block, live, cache)

    def finish(
        self, x: States, qkv: Array, block: Block, live: Live, cache: LayerCache
    ) -> LayerOutput:
        """The rest of the layer, once the queries, keys and values have been projected."""
        with jax.named_scope("attention"):
            attended, cache = cache.attend(qkv, block, self._attention())
            after = self._norm(self.attention_post_norm)
            x = self.output(attended, live, Fused(after=after, residual=x))
        with jax.named_scope("mlp"):
            hidden = self.up(x, live, Fused(before=self._norm(self.mlp_norm)))
            after = self._norm(self.mlp_post_norm)
            return self.down(hidden, live, Fused(self.config.activation, after, x)), cache

    def _norm(self, norm: Norm | None) -> ops.Norm | None:
        return None if norm is None else norm.operation(self.config)

    def _attention(self) -> Attention:
        config = self.config
        return Attention(
            scale=config.attention_scale or config.head_size**-0.5,
            frequencies=config.frequencies(self.first_alike),
            window=config.window(self.first_alike),
            cap=config.attention_cap,
            q_norm=self._norm(self.q_norm),
            k_norm=self._norm(self.k_norm),
        )


_run_layer = jax.jit(Layer.__call__)


class Decoder(nnx.Module):
    """The embedding, the layers, the final norm and the output head."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config = config
        self.embedding = Linear(weights, "embedding")
        self.positions = None if config.rotary else Linear(weights, "positions")
        self.layers = nnx.List(Layer(config, weights, i) for i in range(config.layers))
        self.norm = Norm(weights, "norm")
        self.head = None if config.tied else Linear(weights, "head")

    def embed(self, block: Block) -> States:
        """The residual stream as it enters the first layer."""
        x = self.embedding.take(block.tokens) * self.config.embedding_scale
        return x if self.positions is None else x + self.positions.take(block.positions)

    def __call__(self, block: Block, cache: Cache) -> tuple[list[States], Cache]:
        """The residual stream as it enters each layer and as it leaves the last."""
        live, stream, updated = block.positions < ops.PADDING, [self.embed(block)], []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = _run_layer(layer, stream[-1], block, live, layer_cache)
            stream.append(x)
            updated.append(layer_cache)
        return stream, tuple(updated)

    def logits(self, x: States, live: Live, head: ops.Weight | None = None) -> Array:
        """Applies the output head to the stream that left the last layer.

        `head` is some of its rows, to use in its place.
        """
        if head is None:
            head = _value((self.embedding if self.head is None else self.head).weight)
        logits = ops.linear(x, head, live, Fused(before=self.norm.operation(self.config)))
        return ops.soft_cap(logits, self.config.logit_cap)
