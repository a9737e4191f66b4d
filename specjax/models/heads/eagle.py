"""An EAGLE-3 head (Li et al., arXiv 2503.01840): one layer that reads the target's hidden states.

From a token, and the state at the position before it, it makes the state at that token, whose
logits draft the next. The first state is mixed from the target's; the later ones are its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from specjax import ops
from specjax.models.config import Config, HeadConfig
from specjax.models.decoder import Layer
from specjax.models.modules import Linear, Live, Norm, States, Weights
from specjax.ops.block import Positions
from specjax.ops.pointwise import Fused, apply


@dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadConfig):
    """The variants of EAGLE-3 that published heads use."""

    title = "an EAGLE-3 head"

    feature_norm: Literal["each", "joint"] | None = None
    normed_residual: bool = False
    """Whether the residual stream starts from the normed state, and not the raw one."""
    normed_output: bool = False
    """Whether the next step gets the state after the final norm, as the logits always do."""
    own_embedding: bool = False

    @property
    def method(self) -> str:
        return "eagle3"

    @property
    def borrows_embedding(self) -> bool:
        return not self.own_embedding

    @property
    def feature_count(self) -> int:
        return 3 if self.features is None else len(self.features)

    def weight_shape(self, module: str) -> tuple[int, ...]:
        usual, features = super().weight_shape(module), self.feature_count * self.target_width
        return {
            "qkv": (usual[0], 2 * self.width),
            "head": (self.draft_vocab, self.width),
            "fc": (self.width, features),
            "feature_norm": (features,),
        }.get(module, usual)

    def network(self, weights: Weights) -> "Network":
        return Network(self, weights)

    def features_in(self, target: Config) -> tuple[int, ...]:
        return self.features or (2, target.layers // 2, target.layers - 3)


class Network(nnx.Module):
    """The head's one definition, for decoding and for training."""

    def __init__(self, config: EagleConfig, weights: Weights) -> None:
        self.config = config
        self.feature_norm = Norm(weights, "feature_norm") if config.feature_norm else None
        self.fc = Linear(weights, "fc")
        self.state_norm = Norm(weights, "state_norm")
        self.layer = Layer(config, weights, 0)
        self.norm = Norm(weights, "norm")
        self.head = Linear(weights, "head")

    def mix(self, hidden: Sequence[Array], live: Live) -> States:
        """Fuses the target's hidden states into one state of the head's."""
        x = jnp.stack(hidden, -2).astype(jnp.float32)
        if self.feature_norm is not None:
            norm = self.feature_norm.operation(self.config)
            x = x if self.config.feature_norm == "each" else x.reshape(*live.shape, 1, -1)
            x = apply(norm._replace(scale=norm.scale.reshape(x.shape[-2:])), x)
        return self.fc(x.reshape(*live.shape, -1), live, Fused())

    def __call__(
        self, embedded: States, before: States, positions: Positions, cache: PyTree
    ) -> tuple[States, PyTree]:
        """The state at each embedded token, from the state `before` it."""
        block = ops.Block(jnp.zeros_like(positions), positions)  # a layer reads no token ids
        return self.read(embedded, before, block, cache)

    def read(
        self, embedded: States, before: States, block: ops.Block, cache: PyTree
    ) -> tuple[States, PyTree]:
        """The same for any block, such as a tree."""
        config, layer, live = self.config, self.layer, block.positions < ops.PADDING
        normed = apply(self.state_norm.operation(config), before)
        assert layer.attention_norm is not None
        embedded = apply(layer.attention_norm.operation(config), embedded)
        qkv = layer.qkv(jnp.concatenate([embedded, normed], -1), live, Fused())
        residual = normed if config.normed_residual else before
        x, cache = layer.finish(residual, qkv, block, live, cache)
        return apply(self.norm.operation(config), x) if config.normed_output else x, cache

    @property
    def output_norm(self) -> ops.Norm | None:
        """What a state still needs before the head."""
        return None if self.config.normed_output else self.norm.operation(self.config)

    def logits(self, x: Array, live: Array) -> Float[Array, "*tokens draft_vocab"]:
        return self.head(x, live, Fused(before=self.output_norm))
