"""The kernel before each product. It norms or activates a few rows, and rounds them."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.ops.formats.int8 import FINE_LEVELS, LARGEST
from specjax.ops.hopper.launch import ROWS, THREADS, Ref, aligned, launch
from specjax.ops.pointwise import GATED, Activation, Norm, apply, gate, peak

_CHUNK = 4 * THREADS
"""Where features are independent, a program takes this many, so that a thread makes one load."""


class Operand(NamedTuple):
    """The left operand of a product. Its rows are padded to whole tiles with unspecified values."""

    values: Array
    scales: Float[Array, " 64"] | None = None
    """For int8, each row's scale. The values are all the coarse rows and then all the fine ones."""


def prepare(
    x: Float[Array, "rows features"], before: Norm | Activation | None, dtype: DTypeLike
) -> Operand:
    """`before(x)` in the dtype of the weights."""
    rows, inputs = len(x), x.shape[1] // (2 if before in GATED else 1)
    integers, normed = dtype == jnp.int8, isinstance(before, Norm)
    chunk = inputs if integers or normed else math.gcd(inputs, _CHUNK)
    out = (
        jax.ShapeDtypeStruct((aligned(2 * rows if integers else rows), inputs), dtype),
        jax.ShapeDtypeStruct((ROWS,), jnp.float32) if integers else None,
    )
    scale = before.scale if isinstance(before, Norm) else None
    body = functools.partial(_body, before, chunk)
    return Operand(*launch("operand", body, out, {"row": rows, "chunk": inputs // chunk})(x, scale))


def _body(
    before: Norm | Activation | None, chunk: int, x: Ref, scale: Ref, values: Ref, scales: Ref
) -> None:
    gpu.griddepcontrol_launch_dependents()
    row, start, inputs = lax.axis_index("row"), lax.axis_index("chunk") * chunk, values.shape[1]
    gpu.griddepcontrol_wait()
    own = x[row, pl.ds(start, chunk)]
    if isinstance(before, Norm):
        own *= lax.rsqrt((own * own).sum() / inputs + before.epsilon)
        own *= scale[...].astype(jnp.float32)
    elif before in GATED:
        own = gate(before, own, x[row, pl.ds(inputs + start, chunk)])
    else:
        own = apply(before, own)
    if scales is None:
        values[row, pl.ds(start, chunk)] = own.astype(values.dtype)
        return
    scales[row] = step = peak(jnp.abs(own)) / LARGEST
    levels = own * (1 / jnp.where(step > 0, step, 1))
    coarse = jnp.round(levels)
    for at, part in (row, coarse), (x.shape[0] + row, jnp.round((levels - coarse) * FINE_LEVELS)):
        values[at] = part.astype(jnp.int32).astype(jnp.int8)
