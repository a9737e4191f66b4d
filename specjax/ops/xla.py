"""Products and lookups in plain JAX, written to avoid the slow paths of XLA's back ends."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.ops.peaks import peak
from specjax.ops.weights import Quantized


def multiply(
    x: Float[Array, "*rows inputs"], weight: Array | Quantized
) -> Float[Array, "*rows outputs"]:
    """x @ weight.T, summed in float32."""
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(weight, Quantized):
        y = _integer_dot(rows, weight.values) * weight.scales[None]
    elif len(rows) == 1 and weight.dtype != jnp.float32:
        y = _padded_dot(rows.astype(weight.dtype), weight)
    else:
        y = _dot(rows.astype(weight.dtype), weight)
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def take(matrix: Array, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
    """Rows of a matrix. As bits, because a CPU would widen a whole 16-bit matrix to read a row."""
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


def _dot(rows: Array, matrix: Array) -> Array:
    contract = functools.partial(lax.dot_general, dimension_numbers=(([1], [1]), ([], [])))
    if rows.dtype == jnp.int8:
        return contract(rows, matrix, preferred_element_type=jnp.int32)
    return product(contract, rows, matrix)


def _padded_dot(row: Array, matrix: Array) -> Array:
    """For one narrow row, a CPU takes some twenty times as long as for two, and a GPU widens the
    matrix to float32."""
    return _dot(jnp.pad(row, ((0, 1), (0, 0))), matrix)[:1]


def _integer_dot(rows: Array, matrix: Array) -> Array:
    """int8 by int8, so that no compiler widens the matrix. Two such rows hold a row to 15 bits,
    which its outliers need."""
    scales = peak(jnp.abs(rows))[..., None] / 127
    scaled = rows / jnp.where(scales > 0, scales, 1)
    coarse = jnp.round(scaled)
    both = jnp.concatenate([coarse, jnp.round((scaled - coarse) * 254)]).astype(jnp.int8)
    high, low = jnp.split(_dot(both, matrix).astype(jnp.float32), 2)
    return (high + low / 254) * scales
