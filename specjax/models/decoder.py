"""The decoder-only transformer that every family runs on."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from specjax import ops
from specjax.models.config import Config
from specjax.models.layers import MIXERS, Mixture
from specjax.models.modules import Affine, Linear, Live, Norm, States, Weights
from specjax.ops.block import Block
from specjax.ops.caches import LayerCache, LayerState
from specjax.ops.definition import Attention
from specjax.ops.pointwise import Fused

Cache = tuple[LayerState, ...]
"""For each layer, its keys and values or its recurrent state."""
LayerOutput = tuple[States, LayerState]


class Layer(nnx.Module):
    """Attention or a recurrent mixer, and then a feed-forward network or a mixture of experts."""

    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        # Layers of one kind are traced only once.
        self.config, self.kind, name = config, config.kind(index), f"layers.{index}"
        recurrent, experts = self.kind.recurrent, self.kind.experts

        def norm(present: bool, part: str) -> Norm | None:
            return Norm(weights, f"{name}.{part}") if present else None

        self.attention_norm = norm(config.pre_norms, "attention_norm")
        if recurrent:
            self.mixer = MIXERS[type(recurrent)](config, weights, f"{name}.mixer")
        else:
            self.qkv = Linear(weights, f"{name}.qkv")
            self.q_norm = norm(config.qk_norm, "q_norm")
            self.k_norm = norm(config.qk_norm, "k_norm")
            self.sinks = Affine(weights, f"{name}.sinks") if config.sinks else None
            self.output = Linear(weights, f"{name}.output")
            self.attention_post_norm = norm(config.post_norms, "attention_post_norm")
        self.mlp_norm = norm(config.pre_norms, "mlp_norm")
        if experts:
            self.mixture = Mixture(config, weights, f"{name}.mixture")
        else:
            self.up = Linear(weights, f"{name}.up")
            self.down = Linear(weights, f"{name}.down")
            self.mlp_post_norm = norm(config.post_norms, "mlp_post_norm")

    def __call__(self, x: States, block: Block, live: Live, cache: Any) -> LayerOutput:
        norm = self._norm(self.attention_norm)
        if not self.kind.recurrent:
            return self.finish(x, self.qkv(x, live, Fused(norm)), block, live, cache)
        with jax.named_scope("mixer"):
            x, cache = self.mixer(x, norm, block.chain_positions("A recurrent layer"), live, cache)
        return self._feed_forward(x, live), cache

    def finish(
        self, x: States, qkv: Array, block: Block, live: Live, cache: LayerCache
    ) -> LayerOutput:
        """The rest of the layer, once the queries, keys and values have been projected."""
        with jax.named_scope("attention"):
            attend = self._attend_and_gate if self.config.attention_gate else self._attend
            attended, cache = attend(qkv, block, cache)
            x = self.output(attended, live, self._joining(x, self.attention_post_norm))
        return self._feed_forward(x, live), cache

    @jax.named_scope("mlp")
    def _feed_forward(self, x: States, live: Live) -> States:
        norm = self._norm(self.mlp_norm)
        if self.kind.experts:
            assert norm is not None
            return self.mixture(x, norm, live)
        joining = self._joining(x, self.mlp_post_norm)._replace(before=self.config.activation)
        return self.down(self.up(x, live, Fused(norm)), live, joining)

    def _joining(self, x: States, after: Norm | None) -> Fused:
        """How a block's last product joins the residual stream."""
        return Fused(after=self._norm(after), residual=x, gain=self.config.residual_scale)

    def _norm(self, norm: Norm | None) -> ops.Norm | None:
        return None if norm is None else norm.operation(self.config)

    def _attend(self, qkv: Array, block: Block, cache: LayerCache) -> tuple[Array, LayerCache]:
        config, rotary = self.config, self.kind.rotary
        how = Attention(
            scale=config.attention_scale or config.head_size**-0.5,
            frequencies=rotary.frequencies(config.head_size) if rotary else None,
            window=self.kind.window,
            cap=config.attention_cap,
            q_norm=self._norm(self.q_norm),
            k_norm=self._norm(self.k_norm),
            magnitude=rotary.magnitude if rotary else 1.0,
            sinks=None if self.sinks is None else self.sinks.value,
        )
        return cache.attend(qkv, block, how)

    def _attend_and_gate(
        self, projected: Array, block: Block, cache: LayerCache
    ) -> tuple[Array, LayerCache]:
        """The number of heads is read from a weight, since a device of a mesh has only some."""
        rows, width = projected.shape[:-1], self.output.value.shape[1]
        pairs = projected[..., : 2 * width].reshape(*rows, -1, 2, self.config.head_size)
        queries, gates = (x.reshape(*rows, width) for x in jnp.unstack(pairs, axis=-2))
        qkv = jnp.concatenate([queries, projected[..., 2 * width :]], -1)
        attended, cache = self._attend(qkv, block, cache)
        return attended * jax.nn.sigmoid(gates), cache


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
            head = (self.embedding if self.head is None else self.head).value
        around = Fused(self.norm.operation(self.config), gain=self.config.logit_scale)
        return ops.soft_cap(ops.linear(x, head, live, around), self.config.logit_cap)
