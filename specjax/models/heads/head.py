"""A loaded head of any kind. Its config says what the weights compute."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Int

from specjax.models.config import HeadConfig
from specjax.models.model import Loaded


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Head(Loaded):
    """A pytree whose leaves are its weights. It can only be a draft, and is never sharded."""

    tokens: Int[Array, " draft_vocab"]
    """The target's id of each token that it can draft, in order."""

    @property
    def config(self) -> HeadConfig:
        assert isinstance(self.description.config, HeadConfig)
        return self.description.config

    def __repr__(self) -> str:
        storage = f"{self.quantize or self.dtype} on {self.backend}"
        return f"<{self.name}: {self.config.title}, {storage}>"
