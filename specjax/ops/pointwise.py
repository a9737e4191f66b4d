"""Norms and activations, as plain JAX defines them. The kernels fuse them into other work."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

Activation = Literal["swiglu", "geglu", "gelu"]
GATED = "swiglu", "geglu"
"""These take the gates and then the values, so twice as many features as they give."""


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm, which also subtracts the mean."""

    kind: Literal["rms", "layer"]
    epsilon: float
    scale: Array
    bias: Array | None = None


def apply(operation: Norm | Activation | None, x: Array) -> Array:
    if operation is None:
        return x
    if isinstance(operation, Norm):
        return _normalize(operation, x)
    if operation == "gelu":
        return jax.nn.gelu(x, approximate=True)
    gates, values = jnp.split(x, 2, axis=-1)
    return (jax.nn.silu(gates) if operation == "swiglu" else apply("gelu", gates)) * values


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def _normalize(norm: Norm, x: Array) -> Array:
    if norm.kind == "layer":
        x -= x.mean(-1, keepdims=True)
    x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + norm.epsilon)
    x *= jnp.broadcast_to(norm.scale.astype(x.dtype), x.shape)
    return x if norm.bias is None else x + jnp.broadcast_to(norm.bias.astype(x.dtype), x.shape)
