"""An EAGLE-3 head (Li et al., arXiv 2503.01840): one layer that reads the target's hidden states.

From a token, and the state at the position before it, it makes the state at that token, whose
logits draft the next. The first state is mixed from the target's; the later ones are its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from specjax import ops
from specjax.models.config import EagleConfig
from specjax.models.decoder import Layer, Linear, Norm, Weights
from specjax.models.model import Description, empty_cache
from specjax.models.sharding import Layout
from specjax.ops.pointwise import apply
from specjax.placement import note_platform, platform_of

States = Float[Array, "batch tokens width"]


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


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class EagleHead:
    """A loaded head: a pytree whose leaves are its weights. It can only be a draft."""

    weights: dict[str, ops.Weight]
    tokens: Int[Array, " draft_vocab"]
    """The target's id of each token that it can draft, in order."""
    description: Description = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})
    quantize: str | None = field(default=None, metadata={"static": True})
    layout: Layout | None = field(default=None, metadata={"static": True})
    """On a mesh, each device has all of it."""
    attention: str | None = field(default=None, metadata={"static": True})
    platform: str | None = field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        note_platform(self)

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def config(self) -> EagleConfig:
        assert isinstance(self.description.config, EagleConfig)
        return self.description.config

    @property
    def mesh(self) -> Mesh | None:
        return self.layout.mesh if self.layout else None

    def module(self) -> Network:
        """The Flax module, over these weights."""
        return Network(self.config, self.weights)

    def init_cache(self, batch: int, capacity: int) -> Any:
        kind = self.dtype, self.attention or self.backend, platform_of(self)
        return empty_cache(self.config, self.layout, batch, capacity, *kind)[0]

    def __repr__(self) -> str:
        return f"<{self.name}: an EAGLE-3 head, {self.quantize or self.dtype} on {self.backend}>"
