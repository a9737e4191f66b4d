"""Gemma 4's experts, which run beside the usual network, with norms of their own."""

import jax.numpy as jnp
from flax import nnx

from specjax import ops
from specjax.models.config import Config
from specjax.models.modules import Affine, Linear, Live, Norm, States, Weights
from specjax.ops import experts
from specjax.ops.pointwise import Fused


class SideMixture(nnx.Module):
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self.config = config
        self.router_norm = Norm(weights, f"{name}.router_norm")
        self.router = Linear(weights, f"{name}.router")
        self.expert_scales = Affine(weights, f"{name}.expert_scales")
        self.experts_norm = Norm(weights, f"{name}.experts_norm")
        self.experts_up = Affine(weights, f"{name}.experts_up")
        self.experts_down = Affine(weights, f"{name}.experts_down")
        self.dense_post_norm = Norm(weights, f"{name}.dense_post_norm")
        self.experts_post_norm = Norm(weights, f"{name}.experts_post_norm")

    def __call__(self, x: States, dense: States, after: ops.Norm, live: Live) -> States:
        """The residual stream with both outputs added, given the usual network's."""
        config, like = self.config, self.router.value
        assert config.experts is not None
        how = experts.Mixture(
            up=self.experts_up.value,
            down=self.experts_down.value,
            chosen=config.experts.chosen,
            normalized=True,
            norm=self.experts_norm.operation(config),
            activation=config.activation,
            scales=self.expert_scales.value,
        )
        routing = Fused(self.router_norm.operation(config), gain=config.width**-0.5)
        mixed = experts.mixture(how, x, self.router(x, live, routing), live, jnp.zeros_like(x))
        dense = ops.normalize(self.dense_post_norm.operation(config), dense, like)
        mixed = ops.normalize(self.experts_post_norm.operation(config), mixed, like)
        return x + ops.normalize(after, dense + mixed, like)
