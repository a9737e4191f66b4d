"""Symmetric 8-bit weights, with one scale for each output."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.ops import xla
from specjax.ops.leaves import array_type, scales_fault
from specjax.ops.packed import Arena, Packed
from specjax.ops.pointwise import peak
from specjax.ops.weights import Quantized
from specjax.pytrees import pytree

_LARGEST = 127
"""The level of a row's largest magnitude. -128 is left unused, so that both signs round alike."""
_FINE_LEVELS = 2 * _LARGEST
"""The levels within one level. What rounding leaves is at most a half, so this fills an int8."""


@pytree
class Int8(Quantized):
    """The matrix `values * scales[:, None]`."""

    values: Int[Array, "outputs inputs"]
    scales: Float[Array, " outputs"]

    bits = 8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @classmethod
    def pack(cls, matrix: Array) -> "Int8":
        levels, scales = _in_levels(matrix.astype(jnp.float32))
        return cls(jnp.round(levels).astype(jnp.int8), scales[:, 0])

    @classmethod
    def pack_for_kernels(cls, blocks: Sequence[np.ndarray], isa: str, arena: Arena) -> Packed:
        return Packed.pack(blocks, isa, arena, np.int8, cls.bits)

    def fault(self) -> str | None:
        if getattr(self.values, "dtype", None) != jnp.int8 or self.values.ndim != 2:
            return f"its values are {array_type(self.values)}, not a matrix of int8"
        return scales_fault(self.scales, self.shape[0])

    def multiply(self, x: Array) -> Array:
        x = x.astype(jnp.float32)
        return lax.platform_dependent(x, cuda=self._in_bfloat16, default=self._in_integers)

    def _in_bfloat16(self, x: Array) -> Array:
        """A GPU's compiler fuses the widening into the product.

        For a round's few rows that is quicker than integers are. For a prompt it is slower, but on
        an H100 the Triton kernel that JAX 0.11.2 makes for integers is wrong unless autotuned.
        """
        y = xla.multiply(x, self.values.astype(jnp.bfloat16))
        return y * jnp.broadcast_to(self.scales, y.shape)

    def _in_integers(self, x: Array) -> Array:
        """Multiplies int8 by int8, so that no compiler widens the matrix.

        Each row of x becomes two, a coarse one and its remainder. Together they hold it to 15 bits,
        which its outliers need.
        """
        levels, scales = _in_levels(x.reshape(-1, x.shape[-1]))
        coarse = jnp.round(levels)
        both = jnp.concatenate([coarse, jnp.round((levels - coarse) * _FINE_LEVELS)])
        sums = lax.dot_general(both.astype(jnp.int8), self.values, xla.INPUTS, None, jnp.int32)
        high, low = jnp.split(sums.astype(jnp.float32), 2)
        y = (high + low / _FINE_LEVELS) * scales * self.scales[None]
        return y.reshape(*x.shape[:-1], -1)

    def take_rows(self, ids: Array) -> Array:
        return xla.take(self.values, ids).astype(jnp.float32) * xla.take(self.scales[:, None], ids)


def _in_levels(rows: Array) -> tuple[Array, Array]:
    """The rows scaled to lie within ±127, and their scales. A NaN gives an infinite scale."""
    scales = peak(jnp.abs(rows))[..., None] / _LARGEST
    return rows / jnp.where(scales > 0, scales, 1), scales
