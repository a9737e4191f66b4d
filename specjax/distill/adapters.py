"""Matrices that training leaves as they are, and the low-rank adapters that it trains instead."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax import ops
from specjax.ops.linear import multiply
from specjax.ops.pointwise import Fused
from specjax.ops.weights import Matrix
from specjax.pytrees import pytree


@pytree
class Frozen(Matrix):
    """A matrix and its transpose in int8, so that the CPU kernels run both passes.

    Their integer products are nearly twice as fast as XLA's in float32. Rounding counts as the
    identity in the backward pass.
    """

    forward: ops.Weight
    backward: ops.Weight

    @classmethod
    def of(cls, matrix: np.ndarray, backend: str) -> "Frozen":
        return cls(*(ops.prepare(side, backend, "int8") for side in (matrix, matrix.T)))

    def multiply(self, x: Array) -> Array:
        return _frozen_product(self, x)


@pytree
class Adapted(Matrix):
    """The matrix W + B A of LoRA (Hu et al., arXiv 2106.09685), which is never formed."""

    base: Array | Frozen
    a: Float[Array, "rank inputs"]
    b: Float[Array, "outputs rank"]

    def multiply(self, x: Array) -> Array:
        return multiply(x, self.base) + multiply(multiply(x, self.a), self.b)


def _product(weight: ops.Weight, x: Array) -> Array:
    return ops.linear(x, weight, jnp.ones(x.shape[:-1], bool), Fused())


@jax.custom_vjp
def _frozen_product(matrix: Frozen, x: Array) -> Array:
    return _product(matrix.forward, x)


_frozen_product.defvjp(
    lambda matrix, x: (_product(matrix.forward, x), matrix.backward),
    lambda backward, gradient: (None, _product(backward, gradient)),
)
