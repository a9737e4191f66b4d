"""Products and lookups in plain JAX, written to avoid the slow paths of XLA's CPU backend."""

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
        y = lax.platform_dependent(rows.astype(weight.dtype), weight, cpu=_padded_dot, default=_dot)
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


def _dot(rows: Array, matrix: Array) -> Array:
    wide = jnp.int32 if rows.dtype == jnp.int8 else jnp.float32
    return lax.dot_general(rows, matrix, (([1], [1]), ([], [])), preferred_element_type=wide)


def _padded_dot(row: Array, matrix: Array) -> Array:
    """One narrow row takes some twenty times as long as two."""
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
