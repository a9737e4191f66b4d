"""The decoder-only transformer that every family runs on."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from specjax import ops
from specjax.models.config import Config
from specjax.models.layers import MIXERS, LayerEmbedding, LayerInputs, Mixture, SideMixture
from specjax.models.modules import Affine, Linear, Live, Norm, States, Weights
from specjax.ops.block import Block
from specjax.ops.caches import LayerCache, LayerState
from specjax.ops.definition import Attention
from specjax.ops.pointwise import Fused

M = TypeVar("M", bound=Affine)

Cache = tuple[LayerState | None, ...]
"""For each layer, its keys and values or its recurrent state, unless it borrows another's."""
LayerOutput = tuple[States, LayerState]


class Lent(NamedTuple):
    """A layer's keys and values as it projected them, for a later layer that has none."""

    projections: Array
    k_norm: Array | None


class Layer(nnx.Module):
    """Attention or a recurrent mixer, and then a feed-forward network or a mixture of experts."""

    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        # Layers of one kind are traced only once.
        config, name = config.of_layer(index), f"layers.{index}"
        self.config, self.kind = config, config.kind(index)
        recurrent, experts = self.kind.recurrent, self.kind.experts

        def optional(present: object, module: type[M], part: str) -> M | None:
            return module(weights, f"{name}.{part}") if present else None

        self.attention_norm = optional(config.pre_norms, Norm, "attention_norm")
        if recurrent:
            self.mixer = MIXERS[type(recurrent)](config, weights, f"{name}.mixer")
        else:
            self.qkv = Linear(weights, f"{name}.qkv")
            self.q_norm = optional(config.qk_norm, Norm, "q_norm")
            self.k_norm = optional(config.qk_norm and "k" in config.projections, Norm, "k_norm")
            self.sinks = optional(config.sinks, Affine, "sinks")
            self.output = Linear(weights, f"{name}.output")
            self.attention_post_norm = optional(config.post_norms, Norm, "attention_post_norm")
        self.mlp_norm = optional(config.pre_norms, Norm, "mlp_norm")
        if experts and not experts.beside:
            self.mixture = Mixture(config, weights, f"{name}.mixture")
        else:
            self.up = Linear(weights, f"{name}.up")
            self.down = Linear(weights, f"{name}.down")
            self.mlp_post_norm = optional(config.post_norms, Norm, "mlp_post_norm")
        if experts and experts.beside:
            self.side_mixture = SideMixture(config, weights, f"{name}.side_mixture")
        if config.layer_embedding:
            self.own_embedding = LayerEmbedding(config, weights, f"{name}.own_embedding")
        self.scalar = optional(config.layer_scalars, Affine, "scalar")

    def __call__(self, x: States, block: Block, live: Live, cache: LayerState) -> LayerOutput:
        return self.run(x, block, live, cache)[:2]

    def run(
        self,
        x: States,
        block: Block,
        live: Live,
        cache: Any,
        lent: Lent | None = None,
        embedding: Array | None = None,
    ) -> tuple[States, Any, Lent | None]:
        """A layer with no keys of its own is given its lender's, and that layer's cache."""
        if self.kind.recurrent:
            norm, positions = self.attention_norm, block.chain_positions("A recurrent layer")
            with jax.named_scope("mixer"):
                x, cache = self.mixer(x, self._norm(norm), positions, live, cache)
            x = self._feed_forward(x, live)
        else:
            qkv, lent = self.project(x, live, lent)
            x, cache = self.finish(x, qkv, block, live, cache, lent)
        x = x if embedding is None else self.own_embedding(x, embedding, live)
        return x if self.scalar is None else x * self.scalar.value[0], cache, lent

    def project(self, x: States, live: Live, lent: Lent | None = None) -> tuple[Array, Lent]:
        """The queries, keys and values, and the last two as another layer could borrow them."""
        config, qkv = self.config, self.qkv(x, live, Fused(self._norm(self.attention_norm)))
        if lent is not None:
            return jnp.concatenate([qkv, lent.projections], -1), lent
        keys = config.kv_heads * config.head_size
        qkv = jnp.concatenate([qkv, qkv[..., -keys:]], -1) if config.projections == "qk" else qkv
        return qkv, self.lending(qkv[..., -2 * keys :])

    def lending(self, projections: Array) -> Lent:
        return Lent(projections, None if self.k_norm is None else self.k_norm.value)

    def finish(
        self,
        x: States,
        qkv: Array,
        block: Block,
        live: Live,
        cache: LayerCache,
        lent: Lent | None = None,
    ) -> LayerOutput:
        """Attention and the network after it, once the queries, keys and values are projected."""
        with jax.named_scope("attention"):
            attend = self._attend_and_gate if self.config.attention_gate else self.attend
            attended, cache = attend(qkv, block, cache, lent or self.lending(qkv))
            x = self.output(attended, live, self._joining(x, self.attention_post_norm))
        return self._feed_forward(x, live), cache

    @jax.named_scope("mlp")
    def _feed_forward(self, x: States, live: Live) -> States:
        norm, experts = self._norm(self.mlp_norm), self.kind.experts
        if experts and not experts.beside:
            assert norm is not None
            return self.mixture(x, norm, live)
        hidden, activation = self.up(x, live, Fused(norm)), self.config.activation
        joining = self._joining(x, self.mlp_post_norm)._replace(before=activation)
        if experts:
            assert joining.after is not None
            dense = self.down(hidden, live, Fused(activation))
            return self.side_mixture(x, dense, joining.after, live)
        return self.down(hidden, live, joining)

    def _joining(self, x: States, after: Norm | None) -> Fused:
        """How a block's last product joins the residual stream."""
        return Fused(after=self._norm(after), residual=x, gain=self.config.residual_scale)

    def _norm(self, norm: Norm | None) -> ops.Norm | None:
        return None if norm is None else norm.operation(self.config)

    def attend(
        self, qkv: Array, block: Block, cache: LayerCache, lent: Lent
    ) -> tuple[Array, LayerCache]:
        """A layer that borrows stores its lender's keys and values again, which changes nothing.

        Spare rows of `qkv` after the block's are left out, so that a lone token needs no mask.
        """
        tokens = block.tokens.shape[1]
        attended, cache = cache.attend(qkv[:, :tokens], block, self.attention(lent))
        spare = qkv.shape[1] - tokens
        return jnp.pad(attended, ((0, 0), (0, spare), (0, 0))) if spare else attended, cache

    def attention(self, lent: Lent) -> Attention:
        config, rotary, scale = self.config, self.kind.rotary, lent.k_norm
        return Attention(
            scale=config.attention_scale or config.head_size**-0.5,
            frequencies=rotary.frequencies(config.head_size) if rotary else None,
            window=self.kind.window,
            cap=config.attention_cap,
            q_norm=self._norm(self.q_norm),
            k_norm=None if scale is None else ops.Norm(config.norm, config.epsilon, scale),
            value_norm=config.value_norm,
            magnitude=rotary.magnitude if rotary else 1.0,
            sinks=None if self.sinks is None else self.sinks.value,
        )

    def _attend_and_gate(
        self, projected: Array, block: Block, cache: LayerCache, lent: Lent
    ) -> tuple[Array, LayerCache]:
        """The number of heads is read from a weight, since a device of a mesh has only some."""
        rows, width = projected.shape[:-1], self.output.value.shape[1]
        pairs = projected[..., : 2 * width].reshape(*rows, -1, 2, self.config.head_size)
        queries, gates = (x.reshape(*rows, width) for x in jnp.unstack(pairs, axis=-2))
        qkv = jnp.concatenate([queries, projected[..., 2 * width :]], -1)
        attended, cache = self.attend(qkv, block, cache, lent)
        return attended * jax.nn.sigmoid(gates), cache


_run_layer = jax.jit(Layer.run)


class Decoder(nnx.Module):
    """The embedding, the layers, the final norm and the output head."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config = config
        self.embedding = Linear(weights, "embedding")
        self.positions = None if config.rotary else Linear(weights, "positions")
        self.layers = nnx.List(Layer(config, weights, i) for i in range(config.layers))
        if config.layer_embedding:
            self.layer_inputs = LayerInputs(config, weights, "layer_inputs")
        self.norm = Norm(weights, "norm")
        self.head = None if config.tied else Linear(weights, "head")

    def embed(self, block: Block) -> States:
        """The residual stream as it enters the first layer."""
        x = self.embedding.take(block.tokens) * self.config.embedding_scale
        return x if self.positions is None else x + self.positions.take(block.positions)

    def __call__(self, block: Block, cache: Cache, spare: int = 0) -> tuple[list[States], Cache]:
        """The residual stream as it enters each layer and as it leaves the last.

        It has some `spare` tokens of padding after the block's, for the sake of the products.
        """
        wide = block.padded(spare) if spare else block
        live, stream = wide.positions < ops.PADDING, [self.embed(wide)]
        embeddings: tuple[Array | None, ...] = (None,) * len(cache)
        if self.config.layer_embedding:
            embeddings = self.layer_inputs(wide.tokens, stream[0], live)
        caches, lent = list(cache), dict[int, Lent | None]()
        for index, (layer, embedding) in enumerate(zip(self.layers, embeddings, strict=True)):
            owner = index if layer.config.lender is None else layer.config.lender
            read = wide if layer.kind.recurrent else block
            given = stream[-1], read, live, caches[owner], lent.get(owner), embedding
            x, caches[owner], lent[index] = _run_layer(layer, *given)
            stream.append(x)
        return stream, tuple(caches)

    def logits(self, x: States, live: Live, head: ops.Weight | None = None) -> Array:
        """Applies the output head to the stream that left the last layer.

        `head` is some of its rows, to use in its place.
        """
        if head is None:
            head = (self.embedding if self.head is None else self.head).value
        around = Fused(self.norm.operation(self.config), gain=self.config.logit_scale)
        return ops.soft_cap(ops.linear(x, head, live, around), self.config.logit_cap)
