"""What the kernels share: how one is launched, and how its shared memory is laid out."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as gpu
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

Ref = Any
"""A reference to memory or to a barrier. Pallas exports no type for it."""

ROWS = 64
"""The left operand of a tensor core's instruction always has this many rows."""
ALIGNMENT = 8
"""Shared memory is laid out in tiles of this many rows."""
THREADS = 128
"""A program is one warpgroup. Its threads share a vector equally, so its length is a multiple."""
PROGRAMS = 132
"""The multiprocessors of an H100 or H200. With so many programs, each has one to itself."""


def launch(
    name: str, body: Callable[..., None], out: PyTree, grid: dict[str, int], scratch: Sequence = ()
) -> Callable[..., PyTree]:
    """`body` takes references to the inputs, the outputs and the scratch, in that order.

    It must call `griddepcontrol_wait` before it loads or stores anything in global memory.
    """
    return gpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=gpu.CompilerParams(approx_math=True),
    )


def tiled(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    """Shared memory as tensor cores read it: in tiles whose rows have up to 128 bytes, swizzled."""
    size = jnp.dtype(dtype).itemsize
    swizzle = min(128, shape[-1] * size)
    transforms = gpu.TilingTransform((ALIGNMENT, swizzle // size)), gpu.SwizzleTransform(swizzle)
    return gpu.SMEM(shape, dtype, transforms=transforms)


def aligned(rows: int) -> int:
    return rows + -rows % ALIGNMENT


def along_rows(column: Array, width: int) -> Array:
    """Each row's value in every column. Mosaic has no layout for an axis of one."""
    return jax.lax.broadcast_in_dim(column, (ROWS, width), [0])
