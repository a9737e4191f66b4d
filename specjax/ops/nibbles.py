"""The product of a few rows with four-bit weights on an NVIDIA GPU, as a Pallas kernel.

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
"""Triton multiplies no tile with a shorter side, except that a product may have 8 columns."""
MOST_ROWS = 64
"""Every 16 rows widen the weights again, so for more it is quicker to widen them once in memory."""
_OUTPUTS, _BYTES, _WARPS = 32, 128, 2
"""A tile's outputs, its bytes of each, and its warps. Of 11 tilings that were timed on an H100 at
Llama-3.1-8B's shapes, none was better by a tenth."""
_PROGRAMS, _MOST_SPLITS = 2048, 8
"""The sum over the inputs is split until about this many programs have loads in flight."""

_WIDEN = """{
    .reg .b32 first, last, one, offset, zero;
    mov.b32 one, 0x3f803f80; mov.b32 offset, 0xc308c308; mov.b32 zero, 0x80008000;
    shr.u32 first, $2, SHIFT; and.b32 first, first, 0x0f0f0f0f;
    prmt.b32 last, first, 0x43, 0x4342; prmt.b32 first, first, 0x43, 0x4140;
    fma.rn.bf16x2 first, first, one, offset; fma.rn.bf16x2 last, last, one, offset;
    fma.rn.bf16x2 first, first, $3, zero; fma.rn.bf16x2 $1, last, $4, zero; mov.b32 $0, first;
}"""
"""PTX for four weights at once, from four bytes in $2 and their factors in $3 and $4. Four bits
under the byte 0x43 are the bfloat16 for 128 plus their value, and 136 less is the level. Triton's
own conversions take one weight at a time, and make the product half again as slow."""


def halves(pairs: UInt8[Array, "*bytes"]) -> UInt8[Array, "*bytes 2"]:
    """Each byte's low and high four bits. A GPU is slow to stack two arrays, so both are shifts."""
    shifts = jnp.broadcast_to(jnp.array([0, 4], jnp.uint8), (*pairs.shape, 2))
    return pairs[..., None] >> shifts & 15


def suits(rows: int, pairs: Array, factors: Array) -> bool:
    """Whether the rows are few, and whole tiles cover the matrix, as they do any real model's."""
    whole = all(side % SHORTEST_SIDE == 0 for side in pairs.shape)
    return rows <= MOST_ROWS and whole and 2 * pairs.shape[1] == GROUP * factors.shape[1]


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
    rows = SHORTEST_SIDE // 2 if count <= SHORTEST_SIDE // 2 else SHORTEST_SIDE
    width, depth = math.gcd(outputs, _OUTPUTS), math.gcd(half, _BYTES)
    wanted = max(1, min(_MOST_SPLITS, _PROGRAMS * width // outputs))
    splits = max(n for n in range(1, wanted + 1) if half // depth % n == 0)
    x = jnp.pad(x.astype(jnp.bfloat16), ((0, -count % rows), (0, 0)))
    by_half = x.reshape(len(x), half, 2).transpose(2, 0, 1)
    return pl.pallas_call(
        functools.partial(_tile, depth, interpret),
        jax.ShapeDtypeStruct((splits, len(x), outputs), jnp.float32),
        grid=(len(x) // rows, outputs // width, splits),
        in_specs=[
            pl.BlockSpec((2, rows, half // splits), lambda i, _, k: (0, i, k)),
            pl.BlockSpec((width, half // splits), lambda _, j, k: (j, k)),
            pl.BlockSpec((width, factors.shape[1] // splits), lambda _, j, k: (j, k)),
        ],
        out_specs=pl.BlockSpec((None, rows, width), lambda i, j, k: (k, i, j)),
        compiler_params=triton.CompilerParams(num_warps=_WARPS),
        interpret=interpret,
        name="int4_product",
    )(by_half, pairs, factors)[:, :count].sum(0)


def _tile(depth: int, interpret: bool, x: Any, pairs: Any, factors: Any, out: Any) -> None:
    """`x[0]` has the inputs for the low halves of the bytes, and `x[1]` those for the high.

    The weights are the left operand, since the right one may be as narrow as 8.
    """
    from jax.experimental.pallas import dslice

    width, groups = pairs.shape[0], 2 * depth // GROUP

    def add(step: Array, sums: Array) -> Array:
        part = dslice(step * depth, depth)
        own = factors[:, dslice(step * groups, groups)].astype(jnp.float32).astype(jnp.bfloat16)
        own = lax.broadcast_in_dim(own, (width, groups, GROUP // 2), (0, 1)).reshape(width, depth)
        both = pairs[:, part]
        for half in 0, 1:
            weights = _widen(both, 4 * half, own, interpret)
            sums += lax.dot_general(weights, x[half, :, part], INPUTS, None, jnp.float32)
        return sums

    zeros = jnp.zeros(out.shape[::-1], jnp.float32)
    out[...] = lax.fori_loop(0, pairs.shape[1] // depth, add, zeros).T


def _widen(pairs: Array, shift: int, factors: Array, interpret: bool) -> Array:
    """The weights in one half of each byte. The interpreter runs no PTX, so it has the formula."""
    from jax.experimental.pallas import triton

    if interpret:
        return ((pairs >> shift & 15).astype(factors.dtype) - 8) * factors
    (weights,) = triton.elementwise_inline_asm(
        _WIDEN.replace("SHIFT", str(shift)),
        args=[pairs, factors],
        constraints="=r,=r,r,r,r",
        pack=4,
        result_shape_dtypes=[jax.ShapeDtypeStruct(pairs.shape, factors.dtype)],
    )
    return weights
