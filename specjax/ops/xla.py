"""Products and lookups in plain JAX, written to avoid the slow paths of XLA's back ends."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

INPUTS = ((1,), (1,)), ((), ())
"""The dimension numbers of rows @ matrix.T, for `lax.dot_general`."""


def multiply(x: Float[Array, "*rows inputs"], matrix: Array) -> Float[Array, "*rows outputs"]:
    """x @ matrix.T, summed in float32."""
    rows = x.reshape(-1, x.shape[-1]).astype(matrix.dtype)
    dot = functools.partial(product, functools.partial(lax.dot_general, dimension_numbers=INPUTS))
    if len(rows) == 1 and matrix.dtype != jnp.float32:
        # For one 16-bit row, a CPU takes some twenty times as long as for two, and a GPU widens
        # the matrix to float32.
        y = dot(jnp.pad(rows, ((0, 1), (0, 0))), matrix)[:1]
    else:
        y = dot(rows, matrix)
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def take(matrix: Array, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
    """Rows of a matrix. They are read as bits, or a CPU would widen a whole 16-bit matrix."""
    if matrix.dtype.itemsize != 2:
        return matrix.take(ids, axis=0, mode="clip")
    return matrix.view(jnp.uint16).take(ids, axis=0, mode="clip").view(matrix.dtype)


take.defjvps(lambda tangent, rows, matrix, ids: tangent.take(ids, axis=0, mode="clip"), None)


def product(contract: Callable[..., Array], a: Array, b: Array) -> Array:
    """`contract(a, b)`, a `dot_general` or `einsum` of one float type, summed in float32.

    Left to itself, a GPU would multiply float32 as TF32, and a TPU as bfloat16. And the backward
    pass of bfloat16 would be in float32, on a widened copy of each matrix.
    """
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None

    def wide(a: Array, b: Array) -> Array:
        return contract(a, b, precision=precision, preferred_element_type=jnp.float32)

    if a.dtype != jnp.bfloat16:
        return wide(a, b)
    mixed = jax.custom_jvp(wide)
    mixed.defjvps(
        lambda tangent, _, a, b: contract(tangent, b).astype(jnp.float32),
        lambda tangent, _, a, b: contract(a, tangent).astype(jnp.float32),
    )
    return mixed(a, b)
