"""The product with four-bit weights on an NVIDIA GPU, as a Pallas kernel.

XLA's own products would write the widened matrix to memory first, which is four times the bytes
that were to be saved. This kernel widens one tile at a time, in registers.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8, UInt8

from specjax.ops.xla import INPUTS

GROUP = 16
"""The weights that share a factor. It is `Int4::kShared` in kernels/formats.h."""

SHORTEST_SIDE = 16
"""Triton multiplies no tile with a shorter side."""
_FEW_ROWS, _MANY_ROWS = (16, 32, 256), (128, 64, 32)
"""A tile's rows, outputs and bytes of each output. Few rows wait for memory, so their tiles are
many and deep. These follow from an H100's sizes, and have not been timed."""


def suits(pairs: Array, factors: Array) -> bool:
    """Whether whole tiles cover the matrix, as they do any real model's."""
    whole = all(side % SHORTEST_SIDE == 0 for side in pairs.shape)
    return whole and 2 * pairs.shape[1] == GROUP * factors.shape[1]


def multiply(
    x: Float[Array, "rows inputs"],
    pairs: UInt8[Array, "outputs half"],
    factors: Int8[Array, "outputs groups"],
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    """x @ (levels * factors).T, multiplied in bfloat16 and summed in float32."""
    from jax.experimental import pallas as pl  # slow to import, and only int4 on JAX needs it
    from jax.experimental.pallas import triton

    (outputs, half), count = pairs.shape, len(x)
    rows, width, depth = _FEW_ROWS if count <= 4 * SHORTEST_SIDE else _MANY_ROWS
    width, depth = math.gcd(outputs, width), math.gcd(half, depth)
    x = jnp.pad(x.astype(jnp.bfloat16), ((0, -count % rows), (0, 0)))
    by_half = x.reshape(len(x), half, 2).transpose(2, 0, 1)
    return pl.pallas_call(
        functools.partial(_tile, depth),
        jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid=(len(x) // rows, outputs // width),
        in_specs=[
            pl.BlockSpec((2, rows, half), lambda i, _: (0, i, 0)),
            pl.BlockSpec((width, half), lambda _, j: (j, 0)),
            pl.BlockSpec((width, factors.shape[1]), lambda _, j: (j, 0)),
        ],
        out_specs=pl.BlockSpec((rows, width), lambda i, j: (i, j)),
        compiler_params=triton.CompilerParams(),
        interpret=interpret,
        name="int4_product",
    )(by_half, pairs, factors)[:count]


def _tile(depth: int, x: Any, pairs: Any, factors: Any, out: Any) -> None:
    """`x[0]` has the inputs for the low halves of the bytes, and `x[1]` those for the high."""
    from jax.experimental.pallas import dslice

    width, groups = pairs.shape[0], 2 * depth // GROUP

    def add(step: Array, sums: Array) -> Array:
        part = dslice(step * depth, depth)
        both = pairs[:, part].astype(jnp.int32)
        own = factors[:, dslice(step * groups, groups)].astype(jnp.int32)
        own = lax.broadcast_in_dim(own, (width, groups, GROUP // 2), (0, 1)).reshape(width, depth)
        for half, levels in enumerate([both & 15, both >> 4]):
            weights = ((levels - 8) * own).astype(jnp.float32).astype(jnp.bfloat16)
            sums += lax.dot_general(x[half, :, part], weights, INPUTS, None, jnp.float32)
        return sums

    out[...] = lax.fori_loop(0, pairs.shape[1] // depth, add, jnp.zeros(out.shape, jnp.float32))
