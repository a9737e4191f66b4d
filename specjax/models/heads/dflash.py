"""DFlash and DSpark (arXiv 2607.05147): a few layers that draft a whole block in one pass.

The target's hidden states at the committed tokens become every layer's keys and values. A block is
the newest token, called the anchor, and then mask tokens. Its rows see that context and each other.

DSpark adds two small heads, which run from left to right. The Markov head adds to each slot's
logits a low-rank term for the token before. The confidence head guesses whether a draft is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax import ops
from specjax.models.config import HeadConfig
from specjax.models.decoder import Layer, LayerOutput
from specjax.models.modules import Affine, Linear, Live, Norm, States, Weights, apart
from specjax.ops.block import Block, Positions, Tokens
from specjax.ops.caches import LayerCache
from specjax.ops.pointwise import Fused

Caches = tuple[LayerCache, ...]
Logits = Float[Array, "*slots draft_vocab"]


@dataclass(frozen=True, kw_only=True)
class DflashConfig(HeadConfig):
    title = "a block drafter"

    block_size: int
    from_anchor: bool
    """The layout. If true, row j drafts the token after its position. Otherwise it drafts the token
    at its position, and the anchor's row drafts nothing."""
    mask_token: int
    causal_layers: tuple[int, ...] = ()
    """The layers in which a row does not see the later ones."""
    markov_rank: int = 0
    confidence: Literal["state", "joint"] | None = None
    """What the confidence head reads: a row's state, or also the Markov head's embedding."""
    own_embedding: bool = False
    own_head: bool = False

    @property
    def method(self) -> str:
        return "dspark" if self.markov_rank or self.confidence else "dflash"

    @property
    def drafts(self) -> int:
        return self.block_size - (not self.from_anchor)

    @property
    def borrows_embedding(self) -> bool:
        return not (self.own_embedding and self.own_head)

    def weight_shape(self, module: str) -> tuple[int, ...]:
        """A layer's "qkv" holds only its queries."""
        return {
            "qkv": (self.heads * self.head_size, self.width),
            "kv": (2 * self.kv_heads * self.head_size, self.width),
            "context": (self.width, len(self.features or ()) * self.target_width),
            "head": (self.draft_vocab, self.width),
            "predecessors": (self.vocab_size, self.markov_rank),
            "successors": (self.draft_vocab, self.markov_rank),
            "confidence": (self.width + self.markov_rank * (self.confidence == "joint"),),
            "confidence_bias": (1,),
        }.get(module) or super().weight_shape(module)

    def network(self, weights: Weights) -> "Network":
        return Network(self, weights)


class BlockLayer(Layer):
    """A Qwen3 layer whose keys and values can also be made from the context."""

    def __init__(self, config: DflashConfig, weights: Weights, index: int) -> None:
        super().__init__(config, weights, index)
        self.kv = Linear(weights, f"layers.{index}.kv")

    def read(self, context: States, block: Block, live: Live, cache: LayerCache) -> LayerCache:
        kv = self.kv(context, live, Fused())
        return cache.store(kv, block, self.attention(self.lending(kv)))

    def draft(self, x: States, block: Block, live: Live, cache: LayerCache) -> LayerOutput:
        qkv = self._projections(x, live, Fused(self._norm(self.attention_norm)))
        return self.finish(x, qkv, block, live, cache)

    def _projections(self, x: States, live: Live, fused: Fused) -> Array:
        pairs = zip((self.qkv, self.kv), apart(x, 2), strict=True)
        return jnp.concatenate([linear(own, live, fused) for linear, own in pairs], -1)


class Network(nnx.Module):
    """The drafter's one definition, for decoding and for training.

    The embedding and the output head are left to the caller, since they may be the target's.
    """

    layer_type: ClassVar[Any] = BlockLayer

    def __init__(self, config: DflashConfig, weights: Weights) -> None:
        self.config = config
        self.context = Linear(weights, "context")
        self.context_norm = Norm(weights, "context_norm")
        self.layers = nnx.List(self.layer_type(config, weights, i) for i in range(config.layers))
        self.norm = Norm(weights, "norm")
        if "predecessors.weight" in weights:
            self.predecessors = Linear(weights, "predecessors")
            self.successors = Linear(weights, "successors")
        if config.confidence:
            self.confidence = Affine(weights, "confidence")
            self.confidence_bias = Affine(weights, "confidence_bias")

    def read(self, hidden: Sequence[Array], positions: Positions, caches: Caches) -> Caches:
        """Adds the target's states at some tokens to the context."""
        live, block = positions < ops.PADDING, Block(jnp.zeros_like(positions), positions)
        joined = jnp.concatenate(hidden, -1).astype(jnp.float32)
        context = self.context(joined, live, Fused(after=self.context_norm.operation(self.config)))
        each = zip(self.layers, apart(context, len(caches)), caches, strict=True)
        return tuple(layer.read(own, block, live, cache) for layer, own, cache in each)

    def __call__(
        self, embedded: States, positions: Positions, caches: Caches, remat: bool = False
    ) -> tuple[States, Caches]:
        """Each row's normed state. With `remat`, a backward pass computes each layer again."""
        config, live, stored = self.config, positions < ops.PADDING, list[Any]()
        chain = Block(jnp.zeros_like(positions), positions)  # a layer reads no token ids
        both_ways = chain._replace(mask=jnp.ones((*live.shape, live.shape[1]), bool))
        x, draft = embedded * config.embedding_scale, self.layer_type.draft
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            block = chain if index in config.causal_layers else both_ways
            x, new = (jax.checkpoint(draft) if remat else draft)(layer, x, block, live, cache)
            stored.append(new)
        norm = self.norm.operation(config)
        return ops.normalize(norm, x, self.context.value), tuple(stored)

    def after(self, previous: Tokens, states: States, logits: Logits, live: Live) -> Logits:
        """Each slot's logits, once the token before it is known."""
        if not self.config.markov_rank:
            return logits
        return self.successors(self.predecessors.take(previous), live, Fused(residual=logits))

    def log_odds(self, states: States, markov: Array | None) -> Float[Array, "batch slots"]:
        """The confidence that each slot's draft is kept, if those before it are.

        `markov` is the embedding of the token before, so a draft has no say in its own confidence.
        """
        if self.config.confidence == "joint":
            states = jnp.concatenate([states, markov], -1)  # type: ignore[list-item]
        return (states * self.confidence.value[None, None]).sum(-1) + self.confidence_bias.value[0]


def block_of(config: DflashConfig, anchors: Int[Array, " batch"], at: Array) -> Block:
    """The tokens and the positions of a block for each anchor. One `at` `PADDING` has none."""
    rows = jnp.arange(config.block_size, dtype=jnp.int32)[None]
    tokens = jnp.where(rows == 0, anchors[:, None], config.mask_token)
    return Block(tokens, jnp.minimum(at[:, None] + rows, ops.PADDING))
