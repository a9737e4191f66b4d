"""The multi-token prediction layer that Qwen3.5 ships with, after DeepSeek-V3 (arXiv 2412.19437).

It drafts as an EAGLE head does, from a token and the state at the position before it. The first
state is the target's last, after its final norm. It uses the target's embedding and output head.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from specjax import ops
from specjax.models.config import HeadConfig
from specjax.models.decoder import Layer
from specjax.models.modules import Linear, Live, Norm, States, Weights
from specjax.ops.block import Positions
from specjax.ops.pointwise import Fused, apply


@dataclass(frozen=True, kw_only=True)
class MtpConfig(HeadConfig):
    title = "an MTP layer"

    def weight_shape(self, module: str) -> tuple[int, ...]:
        return (self.width, 2 * self.width) if module == "fc" else super().weight_shape(module)

    def network(self, weights: Weights) -> "Network":
        return Network(self, weights)


class Network(nnx.Module):
    """Its weights include the target's final norm, as "target_norm"."""

    output_norm = None
    """A state is normed already, since the next step reads it so."""

    def __init__(self, config: MtpConfig, weights: Weights) -> None:
        self.config = config
        self.target_norm = Norm(weights, "target_norm")
        self.token_norm = Norm(weights, "token_norm")
        self.state_norm = Norm(weights, "state_norm")
        self.fc = Linear(weights, "fc")
        self.layer = Layer(config, weights, 0)
        self.norm = Norm(weights, "norm")

    def mix(self, hidden: Sequence[Array], live: Live) -> States:
        return self._normed(self.target_norm, hidden[0].astype(jnp.float32))

    def __call__(
        self, embedded: States, before: States, positions: Positions, cache: PyTree
    ) -> tuple[States, PyTree]:
        """The state at each embedded token, from the state `before` it."""
        return self.read(embedded, before, ops.Block(jnp.zeros_like(positions), positions), cache)

    def read(
        self, embedded: States, before: States, block: ops.Block, cache: PyTree
    ) -> tuple[States, PyTree]:
        """The same for any block, such as a tree."""
        live = block.positions < ops.PADDING
        both = self._normed(self.token_norm, embedded), self._normed(self.state_norm, before)
        x, cache = self.layer(self.fc(jnp.concatenate(both, -1), live, Fused()), block, live, cache)
        return self._normed(self.norm, x), cache

    def _normed(self, norm: Norm, x: States) -> States:
        return apply(norm.operation(self.config), x)
