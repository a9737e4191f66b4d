"""The modules that hold a decoder's weights."""

from collections.abc import Mapping

from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from specjax import ops
from specjax.models.config import Config
from specjax.ops.block import Tokens
from specjax.ops.pointwise import Fused

Weights = Mapping[str, ops.Weight]
States = Float[Array, "batch tokens width"]
Live = Bool[Array, "batch tokens"]
"""Which tokens are not padding."""


def apart(x: States, count: int) -> list[States]:
    """One input for several products. XLA would join those that share it, by copying weights."""
    return lax.optimization_barrier([x] * count)


class Affine(nnx.Module):
    """A weight, and a bias if the checkpoint has one."""

    def __init__(self, weights: Weights, name: str) -> None:
        bias = weights.get(f"{name}.bias")
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.bias = None if bias is None else nnx.Param(bias)

    @property
    def value(self) -> PyTree:
        return self.weight.get_value()

    @property
    def offset(self) -> PyTree:
        return None if self.bias is None else self.bias.get_value()


class Norm(Affine):
    """A norm's parameters. The linear layer or the attention beside it applies the norm."""

    def operation(self, config: Config) -> ops.Norm:
        return ops.Norm(config.norm, config.epsilon, self.value, self.offset)


class Linear(Affine):
    """A linear layer, or by `take` an embedding."""

    def __call__(self, x: Array, live: Live, fused: Fused) -> Array:
        return ops.linear(x, self.value, live, fused._replace(bias=self.offset))

    def take(self, ids: Tokens) -> States:
        return ops.take_rows(self.value, ids)
