"""A linear layer by the kernels where they suit it, and by XLA where they do not."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from specjax.ops import transformable
from specjax.ops.formats.int8 import Int8
from specjax.ops.linear import finish
from specjax.ops.linear import linear as by_xla
from specjax.ops.pointwise import Activation, Fused, Norm, apply
from specjax.ops.weights import Matrix, Weight

MOST_ROWS = 64
"""One instruction's. An int8 product takes two for each row of its input."""
_INPUTS, _OUTPUTS = 128, 16
"""A matrix's sides are multiples of these: a feature for each thread, and an instruction's step."""
_MOST_INPUTS = 2**15
"""The threads of one program may have to hold a whole row."""


class _Before(NamedTuple):
    """What is static of the step before a product: an activation, or an RMSNorm's epsilon."""

    activation: Activation | None = None
    epsilon: float = 0.0

    def operation(self, scale: Array | None) -> Norm | Activation | None:
        return self.activation if scale is None else Norm("rms", self.epsilon, scale)


def suits(rows: int, weight: Weight | Matrix) -> bool:
    if isinstance(weight, Int8):
        rows *= 2
    elif not isinstance(weight, jax.Array) or weight.dtype.itemsize != 2:
        return False
    outputs, inputs = weight.shape
    whole = inputs % _INPUTS == outputs % _OUTPUTS == 0
    return whole and 0 < rows <= MOST_ROWS and inputs <= _MOST_INPUTS


def linear(x: Array, weight: Weight | Matrix, live: Bool[Array, "*rows"], fused: Fused) -> Array:
    """As `ops.linear`."""
    rows = math.prod(x.shape[:-1])
    if not suits(rows, weight):
        return by_xla(x, weight, live, fused)
    step, scale = fused.before, None
    if isinstance(step, Norm) and step.kind == "rms" and step.bias is None:
        before, scale = _Before(epsilon=step.epsilon), step.scale
    elif isinstance(step, Norm) or step == "clamped":
        before, x = _Before(), apply(step, x)
    else:
        before = _Before(step)
    residual = None
    if fused.bias is fused.after is None and fused.gain in (None, 1) and fused.residual is not None:
        residual, fused = fused.residual.reshape(rows, -1).astype(jnp.float32), Fused()
    y = _product(before, x.reshape(rows, -1).astype(jnp.float32), scale, weight, residual)
    return finish(y.reshape(*x.shape[:-1], -1), fused)


@jax.jit(static_argnums=0)
def _product(before: _Before, *arrays: Array | Int8 | None) -> Float[Array, "rows outputs"]:
    ways = (functools.partial(way, before) for way in (_by_kernels, _by_definition))
    return transformable.call(*ways, *arrays, alone=True)


def _by_kernels(
    before: _Before, x: Array, scale: Array | None, weight: Array | Int8, residual: Array | None
) -> Array:
    from specjax.ops.hopper import operands, product

    matrix, scales = (weight.values, weight.scales) if isinstance(weight, Int8) else (weight, None)
    operand = operands.prepare(x, before.operation(scale), matrix.dtype)
    return product.multiply(len(x), operand, matrix, scales, residual)


def _by_definition(
    before: _Before, x: Array, scale: Array | None, weight: Array | Int8, residual: Array | None
) -> Array:
    live = jnp.ones(len(x), bool)
    return by_xla(x, weight, live, Fused(before.operation(scale), residual=residual))
