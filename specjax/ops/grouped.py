"""Products of tiles of rows, each with its own expert's run of a matrix.

A CPU or a TPU takes the tiles in turn, and skips the empty ones. On a GPU such a loop would wait
for the host, so a Pallas kernel reads each tile's expert where it lies.
"""

import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from specjax.machine import default_device
from specjax.ops import xla
from specjax.ops.formats.int8 import Int8
from specjax.ops.linear import multiply as multiply_rows
from specjax.ops.nibbles import SHORTEST_SIDE
from specjax.ops.trial import failure_of, quick_jit
from specjax.ops.weights import Compressed, Matrix

Tiles = Float[Array, "tiles rows features"]

_OUTPUTS, _INPUTS = 32, 128
"""The part of an expert that one step reads. Narrow parts spread a few experts over all of an
H100's multiprocessors. These have not been timed."""


def multiply(x: Tiles, weight: PyTree, experts: Int[Array, " tiles"], count: int) -> Tiles:
    """Each tile times its expert's matrix, of `count`. A tile whose expert is -1 is unspecified."""
    size = weight.shape[0] // count
    values = weight.values if isinstance(weight, Int8) else weight
    whole = size % SHORTEST_SIDE == weight.shape[1] % SHORTEST_SIDE == 0
    suits = whole and not isinstance(values, Matrix) and _kernel_works()
    return lax.platform_dependent(
        *(x, weight, experts),
        cuda=functools.partial(_by_kernel if suits else _at_once, size),
        default=functools.partial(_in_turn, size),
    )


def _one_tile(size: int, weight: PyTree, x: Array, expert: Array) -> Array:
    ids = expert * size + jnp.arange(size)
    own = weight.some_rows(ids) if isinstance(weight, Compressed) else xla.take(weight, ids)
    return multiply_rows(x, own)


def _in_turn(size: int, x: Tiles, weight: PyTree, experts: Array) -> Tiles:
    def tile(given: tuple[Array, Array]) -> Array:
        empty = jnp.zeros((x.shape[1], size), jnp.float32)
        return lax.cond(given[1] < 0, lambda: empty, lambda: _one_tile(size, weight, *given))

    return lax.map(tile, (x, experts))


def _at_once(size: int, x: Tiles, weight: PyTree, experts: Array) -> Tiles:
    """It copies each tile's expert, so it is only for the formats that the kernel cannot read."""
    return jax.vmap(functools.partial(_one_tile, size, weight))(x, experts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 4))
def _by_kernel(
    size: int, x: Tiles, weight: PyTree, experts: Array, interpret: bool = False
) -> Tiles:
    """For plain and int8 matrices whose experts have `size` rows each."""
    from jax.experimental import pallas as pl  # slow to import, and only experts on JAX need it
    from jax.experimental.pallas import triton

    (tiles, count, inputs), is_int8 = x.shape, isinstance(weight, Int8)
    rows, width = max(SHORTEST_SIDE, pl.next_power_of_2(count)), math.gcd(size, _OUTPUTS)
    x = x.astype(jnp.bfloat16 if is_int8 else weight.dtype)
    y = pl.pallas_call(
        functools.partial(_tile, size),
        jax.ShapeDtypeStruct((tiles, rows, size), jnp.float32),
        grid=(tiles, size // width),
        in_specs=[
            pl.BlockSpec((None, rows, inputs), lambda i, _: (i, 0, 0)),
            pl.BlockSpec(),
            pl.BlockSpec(),
        ],
        out_specs=pl.BlockSpec((None, rows, width), lambda i, j: (i, 0, j)),
        compiler_params=triton.CompilerParams(),
        interpret=interpret,
        name="expert_product",
    )(
        jnp.pad(x, ((0, 0), (0, rows - count), (0, 0))),
        weight.values if is_int8 else weight,
        experts,
    )
    return y[:, :count] * weight.scales.reshape(-1, 1, size)[experts] if is_int8 else y[:, :count]


@_by_kernel.defjvp
def _by_definition(size: int, _: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    """Pallas cannot transpose a kernel."""
    return jax.jvp(functools.partial(_at_once, size), primals, tangents)


def _tile(size: int, x: Any, matrix: Any, experts: Any, out: Any) -> None:
    from jax.experimental.pallas import dslice, program_id

    expert, width, depth = experts[program_id(0)], out.shape[1], math.gcd(x.shape[1], _INPUTS)
    own = dslice(expert * size + program_id(1) * width, width)
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None

    def add(step: Array, sums: Array) -> Array:
        part = dslice(step * depth, depth)
        weights = matrix[own, part].astype(jnp.float32).astype(x.dtype)
        return sums + lax.dot_general(x[:, part], weights, xla.INPUTS, precision, jnp.float32)

    steps = (expert >= 0).astype(jnp.int32) * (x.shape[1] // depth)
    out[...] = lax.fori_loop(0, steps, add, jnp.zeros(out.shape, jnp.float32))


@functools.cache
def _kernel_works() -> bool:
    """Tries it on the GPU, if there is one. Without one it can still be compiled."""
    if default_device().platform == "gpu" and (fault := failure_of(largest_error, tolerance=0)):
        warnings.warn(
            f"Experts are being copied for each product, which is slower, since their kernel does "
            f"not work on this {default_device().device_kind}: {fault}.",
            stacklevel=2,
        )
        return False
    return True


def largest_error(interpret: bool = False) -> float:
    """How far the kernel is from the definition. Small whole numbers make both exact."""
    random, size, experts = np.random.default_rng(0), 64, jnp.array([2, 0, 2, -1])
    x = jnp.asarray(random.integers(-8, 8, (len(experts), 5, 256)), jnp.float32)
    matrix = jnp.asarray(random.integers(-8, 8, (3 * size, 256)), jnp.int8)
    definition = quick_jit(functools.partial(_at_once, size), default_device())
    expected, errors = definition(x, matrix.astype(jnp.float32), experts), []
    for weight in matrix.astype(jnp.bfloat16), Int8(matrix, jnp.ones(len(matrix))):
        found = jax.jit(_by_kernel, static_argnums=(0, 4))(size, x, weight, experts, interpret)
        errors.append(jnp.abs(found - expected)[:-1].max())
    return float(np.max(errors))
