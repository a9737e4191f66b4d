"""A matrix whose inputs are stored in another order, as GPTQ's `desc_act` leaves them."""

import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from specjax.ops.pointwise import Fused, Norm
from specjax.pytrees import pytree


@pytree
class Reordered:
    """Column i of `matrix` takes the input `order[i]`. That makes each group a run of columns."""

    matrix: PyTree
    order: Int[Array, " inputs"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def operands(self, x: Array, fused: Fused) -> tuple[Array, Fused]:
        """The input in the matrix's order. A norm or an activation before it stays fused."""
        if isinstance(norm := fused.before, Norm):
            bias = None if norm.bias is None else norm.bias[self.order]
            fused = fused._replace(before=norm._replace(scale=norm.scale[self.order], bias=bias))
        halves = x.reshape(*x.shape[:-1], -1, len(self.order))  # a gated activation has two
        return halves[..., self.order].reshape(x.shape), fused

    def restored(self, rows: Array) -> Array:
        """Some of `matrix`'s rows in the order of the inputs."""
        return rows[..., jnp.argsort(self.order)]
