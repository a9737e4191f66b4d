"""A loaded head of any kind. Its config says what the weights compute."""

from dataclasses import dataclass, field

import jax
from jaxtyping import Array, Int

from specjax import ops
from specjax.models.config import HeadConfig
from specjax.models.decoder import Cache
from specjax.models.model import Description, Loaded, empty_cache
from specjax.placement import Placement


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Head(Loaded):
    """A pytree whose leaves are its weights. It can only be a draft, and is never sharded."""

    weights: dict[str, ops.Weight]
    tokens: Int[Array, " draft_vocab"]
    """The target's id of each token that it can draft, in order."""
    description: Description = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})
    quantize: str | None = field(default=None, metadata={"static": True})
    placement: Placement = field(default_factory=Placement.on, metadata={"static": True})
    attention: str | None = field(default=None, metadata={"static": True})

    @property
    def config(self) -> HeadConfig:
        assert isinstance(self.description.config, HeadConfig)
        return self.description.config

    def init_cache(self, batch: int, capacity: int) -> Cache:
        kernel = self.attention or self.backend
        return empty_cache(self.config, self.placement, batch, capacity, self.dtype, kernel)

    def __repr__(self) -> str:
        storage = f"{self.quantize or self.dtype} on {self.backend}"
        return f"<{self.name}: {self.config.title}, {storage}>"
