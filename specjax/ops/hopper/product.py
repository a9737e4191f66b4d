"""The product of a few rows with a matrix, at the speed that the matrix can be read.

Each program takes some outputs, and streams their weights through a ring of stages in shared
memory. The tensor cores always multiply 64 rows. Those after the operand's own are whatever follows
it in the ring, and their results are never stored.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from specjax.ops.formats.int8 import FINE_LEVELS
from specjax.ops.hopper.launch import ALIGNMENT, PROGRAMS, ROWS, Ref, along_rows, launch, tiled
from specjax.ops.hopper.operands import Operand

_WIDEST = 64
"""The most outputs of a program. A larger matrix gets more programs, which even out its end."""
_SHARED_BYTES, _RESIDENT = 110 * 2**10, 2 * PROGRAMS
"""Under half of a multiprocessor's shared memory, so that the next kernel fits beside this one."""
_LENGTHS, _FEWEST_STAGES = (512, 256, 128), 4
"""The bytes of each row in a step. It takes the longest that leaves room for so many stages."""
_FETCHED_BYTES = 16 * 2**20
"""What is fetched ahead: a third of the L2 cache, or 5 microseconds of an H100's reading."""
_LEAD_BYTES = 6 * 2**20
"""The next kernels start when this much is left to read, which is about as long as a launch takes.
If they started sooner, this matrix would push what they fetch out of the cache."""
_PROGRAMS = PROGRAMS


class Plan(NamedTuple):
    """How a matrix is cut up."""

    width: int
    """A program's outputs."""
    depth: int
    """The inputs in one step."""
    steps: int
    stages: int
    fetched: int
    """The steps whose weights are fetched into the L2 cache before the input is ready."""
    lead: int
    """How many steps before the end the next kernels may start."""

    @classmethod
    def of(cls, rows: int, matrix: Array) -> "Plan":
        """Every program reads all of the rows, so it takes at least as many outputs."""
        (outputs, inputs), size = matrix.shape, matrix.dtype.itemsize
        tile = 2 * ALIGNMENT // size  # integer instructions take outputs in sixteens
        widths = [n for n in range(tile, _WIDEST + 1, tile) if outputs % n == 0]
        width = next((n for n in widths if n >= rows and outputs <= n * _PROGRAMS), widths[-1])
        results = 2 if matrix.dtype == jnp.int8 else 1
        room = _SHARED_BYTES - results * ROWS * width * jnp.float32.dtype.itemsize

        def stages_of(depth: int) -> int:
            return (room // (depth * size) - ROWS + rows) // (rows + width)

        depths = [math.gcd(inputs, length // size) for length in _LENGTHS]
        depth = next((n for n in depths if stages_of(n) >= _FEWEST_STAGES), depths[-1])
        steps, step_bytes = inputs // depth, width * depth * size * min(outputs // width, _RESIDENT)
        counts = stages_of(depth), _FETCHED_BYTES // step_bytes, 1 + _LEAD_BYTES // step_bytes
        return cls(width, depth, steps, *(min(steps, count) for count in counts))


class _Arrays(NamedTuple):
    x: Operand
    matrix: Ref
    scales: Ref
    residual: Ref


class _Shared(NamedTuple):
    x: Ref
    matrix: Ref
    filled: Ref
    """A barrier for each stage."""
    sums: Ref
    result: Ref
    """It holds the residual first."""
    residual_read: Ref


def multiply(
    rows: int,
    x: Operand,
    matrix: Array,
    scales: Float[Array, " outputs"] | None,
    residual: Float[Array, "rows outputs"] | None,
) -> Float[Array, "rows outputs"]:
    """residual + x @ matrix.T in float32, for the first `rows` of x. Only int8 has `scales`."""
    height, outputs = len(x.values), len(matrix)
    plan = Plan.of(height, matrix)
    shared = _Shared(
        tiled(((plan.stages - 1) * height + ROWS, plan.depth), matrix.dtype),
        tiled((plan.stages, plan.width, plan.depth), matrix.dtype),
        gpu.Barrier(num_arrivals=2, num_barriers=plan.stages),
        None if scales is None else gpu.SMEM((ROWS + rows, plan.width), jnp.float32),
        gpu.SMEM((ROWS, plan.width), jnp.float32),
        gpu.Barrier(),
    )
    out, grid = jax.ShapeDtypeStruct((rows, outputs), jnp.float32), {"tile": outputs // plan.width}
    kernel = launch("product", functools.partial(_body, plan), out, grid, [shared])
    return kernel(_Arrays(x, matrix, scales, residual))


def _body(plan: Plan, given: _Arrays, out: Ref, shared: _Shared) -> None:
    rows, outputs = out.shape[0], pl.ds(lax.axis_index("tile") * plan.width, plan.width)
    matrix = given.matrix.at[outputs]

    # The L2 cache is coherent, so this is safe even if the kernel before is writing the weights.
    @pl.loop(0, plan.fetched)
    def _(step: Array) -> None:
        gpu.async_prefetch(matrix.at[:, pl.ds(step * plan.depth, plan.depth)])

    gpu.griddepcontrol_wait()
    if given.residual is not None:
        residual = given.residual.at[:, outputs]
        gpu.copy_gmem_to_smem(residual, shared.result.at[:rows], shared.residual_read)
    sums = gpu.ACC((ROWS, plan.width), jnp.float32 if given.scales is None else jnp.int32)
    y = pl.run_scoped(functools.partial(_stream, plan, given.x.values, matrix, shared), sums)
    if given.scales is not None:
        y = _scaled(y, rows, given.x.scales, given.scales.at[outputs], shared.sums)
    if given.residual is not None:
        gpu.barrier_wait(shared.residual_read)
        y += _load(shared.result, gpu.Layout.WGMMA)
    shared.result[...] = y
    gpu.commit_smem()
    gpu.copy_smem_to_gmem(shared.result.at[:rows], out.at[:, outputs])
    gpu.wait_smem_to_gmem(0)


def _stream(plan: Plan, x: Ref, matrix: Ref, shared: _Shared, sums: Ref) -> Array:
    """Sums over the inputs, and refills each stage as soon as it has been multiplied."""

    def rows_of(stage: Array, count: int) -> Ref:
        return shared.x.at[pl.ds(pl.multiple_of(stage * x.shape[0], ALIGNMENT), count)]

    def fill(step: Array) -> None:
        stage, inputs = lax.rem(step, plan.stages), pl.ds(step * plan.depth, plan.depth)
        filled = shared.filled.at[stage]
        gpu.copy_gmem_to_smem(matrix.at[:, inputs], shared.matrix.at[stage], filled)
        gpu.copy_gmem_to_smem(x.at[:, inputs], rows_of(stage, x.shape[0]), filled)

    pl.loop(0, plan.stages)(fill)

    @pl.loop(0, plan.steps)
    def _(step: Array) -> None:
        stage = lax.rem(step, plan.stages)
        pl.when(step == plan.steps - plan.lead)(gpu.griddepcontrol_launch_dependents)
        gpu.barrier_wait(shared.filled.at[stage])
        gpu.wgmma(sums, rows_of(stage, ROWS), shared.matrix.at[stage].transpose((1, 0)))
        gpu.wgmma_wait(0)
        pl.when(step + plan.stages < plan.steps)(lambda: fill(step + plan.stages))

    return sums[...].astype(jnp.float32)


def _scaled(sums: Array, rows: int, of_rows: Ref, of_outputs: Ref, spare: Ref) -> Array:
    """Adds each coarse row's fine one, which another thread holds, and applies both scales."""
    layout = gpu.Layout.WGMMA
    spare[:ROWS] = sums
    sums += _load(spare.at[rows:], layout) / FINE_LEVELS
    sums *= along_rows(_load(of_rows, layout.reduce(1)), sums.shape[1])
    return sums * lax.broadcast_in_dim(_load(of_outputs, layout.reduce(0)), sums.shape, [1])


def _load(ref: Ref, layout: Ref) -> Array:
    """It happens once in a program, so conflicts between banks do not matter."""
    return gpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]
