"""Tries the kernels' products on a device. `fused` tries their attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from specjax.machine import Device
from specjax.ops.formats.int8 import LARGEST, Int8
from specjax.ops.hopper.linear import linear
from specjax.ops.linear import linear as by_xla
from specjax.ops.pointwise import Fused, Norm
from specjax.ops.trial import quick_jit
from specjax.ops.weights import Weight

_ROWS, _OUTPUTS, _INPUTS = 5, 256, 4096
"""A round's rows, several programs, and enough steps to go round the ring of stages."""


@functools.cache
def largest_error(dtype: str, device: Device) -> float:
    """How far a product of each format is from float32's, for results of unit variance."""
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    levels = np.round(LARGEST * np.tanh(normal((_OUTPUTS, _INPUTS))))
    scales = 1 / np.linalg.norm(levels, axis=1)
    given = normal((_ROWS, _INPUTS)), normal(_INPUTS), normal((_ROWS, _OUTPUTS))

    def error(matrix: jax.Array, rounded: Int8, x: jax.Array, *vectors: jax.Array) -> jax.Array:
        (scale, residual), live = vectors, jnp.ones(_ROWS, bool)
        cases: list[tuple[jax.Array, Weight, Fused]] = [
            (x, matrix.astype(dtype), Fused(Norm("rms", 1e-5, scale))),
            (jnp.hstack([x, -x[::-1]]), rounded, Fused("swiglu", residual=residual)),
        ]
        gaps = [linear(x, own, live, how) - by_xla(x, matrix, live, how) for x, own, how in cases]
        return jnp.array(gaps)

    weights = levels * scales[:, None], Int8(levels.astype(np.int8), scales)
    gaps = quick_jit(error, device)(*jax.device_put((*weights, *given), device))
    return float(np.nan_to_num(np.abs(gaps), nan=np.inf).max())
