"""Gemma 4's embeddings for each layer, which give a small model many weights that cost no time."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax import ops
from specjax.models.config import Config
from specjax.models.modules import Linear, Live, Norm, States, Weights
from specjax.ops.block import Tokens
from specjax.ops.pointwise import Fused


class LayerInputs(nnx.Module):
    """Each layer's input: a row of a table, and a projection of the token's usual embedding."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self.config = config
        self.layer_embedding = Linear(weights, f"{name}.layer_embedding")
        self.layer_projection = Linear(weights, f"{name}.layer_projection")
        self.layer_norm = Norm(weights, f"{name}.layer_norm")

    def __call__(self, tokens: Tokens, x: States, live: Live) -> tuple[Array, ...]:
        config, projection = self.config, self.layer_projection
        shape = *tokens.shape, config.layers, config.layer_embedding
        projected = projection(x, live, Fused(gain=config.width**-0.5)).reshape(shape)
        normed = ops.normalize(self.layer_norm.operation(config), projected, like=projection.value)
        own = self.layer_embedding.take(tokens).reshape(shape) * config.layer_embedding**0.5
        return jnp.unstack((normed + own) * 0.5**0.5, axis=2)


class LayerEmbedding(nnx.Module):
    """A layer's last block, in which the residual stream gates that input."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self.config = config
        self.embedding_gate = Linear(weights, f"{name}.embedding_gate")
        self.embedding_out = Linear(weights, f"{name}.embedding_out")
        self.post_norm = Norm(weights, f"{name}.post_norm")

    def __call__(self, x: States, own: Float[Array, "batch tokens size"], live: Live) -> States:
        gated = jnp.concatenate([self.embedding_gate(x, live, Fused()), own], -1)
        around = Fused(self.config.activation, self.post_norm.operation(self.config), x)
        return self.embedding_out(gated, live, around)
