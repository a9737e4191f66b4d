"""An EAGLE-3 head (Li et al., arXiv 2503.01840): one layer that reads the target's hidden states.

From a token, and the state at the position before it, it makes the state at that token, whose
logits draft the next. The first state is mixed from the target's; the later ones are its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax import ops
from specjax.models.config import Config, HeadConfig
from specjax.models.decoder import Layer, Linear, Norm, Weights
from specjax.ops.pointwise import apply

States = Float[Array, "batch tokens width"]


@dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadConfig):
    """The variants of EAGLE-3 that published heads use."""

    title = "an EAGLE-3 head"

    feature_norm: Literal["each", "joint"] | None = None
    normed_residual: bool = False
    """Whether the layer adds to the state as it normed it."""
    normed_output: bool = False
    """Whether the next step gets the state after the final norm, as the logits always do."""
    own_embedding: bool = False

    @property
    def borrows_embedding(self) -> bool:
        return not self.own_embedding

    @property
    def feature_count(self) -> int:
        return 3 if self.features is None else len(self.features)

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

    def mix(self, hidden: Sequence[Array], live: Bool[Array, "batch tokens"]) -> States:
        """The target's hidden states, as one of the head's."""
        x = jnp.stack(hidden, -2).astype(jnp.float32)
        if self.feature_norm is not None:
            norm = self.feature_norm.operation(self.config)
            x = x if self.config.feature_norm == "each" else x.reshape(*live.shape, 1, -1)
            x = apply(norm._replace(scale=norm.scale.reshape(x.shape[-2:])), x)
        return self.fc(x.reshape(*live.shape, -1), live)

    def __call__(
        self, embedded: States, before: States, positions: Int[Array, "batch tokens"], cache: Any
    ) -> tuple[States, Any]:
        config, layer, live = self.config, self.layer, positions < ops.PADDING
        normed = apply(self.state_norm.operation(config), before)
        both = jnp.concatenate(
            [apply(layer.attention_norm.operation(config), embedded), normed], -1
        )
        residual = normed if config.normed_residual else before
        x, cache = layer.finish(residual, layer.qkv(both, live), positions, live, cache)
        return apply(self.norm.operation(config), x) if config.normed_output else x, cache

    def logits(self, x: Array, live: Array) -> Float[Array, "*tokens draft_vocab"]:
        norm = None if self.config.normed_output else self.norm.operation(self.config)
        return self.head(x, live, before=norm)
