"""Norms and activations, as plain JAX defines them. The kernels fuse them into other work."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Activation = Literal["swiglu", "geglu", "gelu", "clamped"]
GATED = "swiglu", "geglu", "clamped"
"""These take the gates and then the values, so twice as many features as they give. The last is
gpt-oss's clamped SwiGLU, in which gates and values alternate."""
CLAMP, STEEPNESS = 7.0, 1.702
"""That activation's limit, and the slope that makes its sigmoid approximate GELU."""


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm, which also subtracts the mean."""

    kind: Literal["rms", "layer"]
    epsilon: float
    scale: Array
    bias: Array | None = None


class Fused(NamedTuple):
    """The steps around a matrix product: residual + after(gain * (before(x) @ weight.T + bias)).

    They are one operation so that a decoder layer is five calls to the CPU kernels, and so that no
    reduction is left to XLA, whose sums differ in their last bit between one row and several.
    """

    before: Norm | Activation | None = None
    after: Norm | None = None
    residual: Float[Array, "*rows outputs"] | None = None
    bias: Float[Array, " outputs"] | None = None
    gain: float | None = None


def apply(operation: Norm | Activation | None, x: Array) -> Array:
    if operation is None:
        return x
    if isinstance(operation, Norm):
        return _normalize(operation, x)
    if operation == "gelu":
        return jax.nn.gelu(x, approximate=True)
    if operation == "clamped":
        gates, values = jnp.minimum(x[..., ::2], CLAMP), x[..., 1::2].clip(-CLAMP, CLAMP)
        return gates * jax.nn.sigmoid(STEEPNESS * gates) * (values + 1)
    gates, values = jnp.split(x, 2, axis=-1)
    return (jax.nn.silu(gates) if operation == "swiglu" else apply("gelu", gates)) * values


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def peak(x: Float[Array, "*rows size"]) -> Float[Array, "*rows"]:
    """Each row's largest value, or infinity if it has a NaN, which some back ends would skip."""
    return jnp.where(jnp.isnan(x), jnp.inf, x).max(-1)


def _normalize(norm: Norm, x: Array) -> Array:
    if norm.kind == "layer":
        x -= x.mean(-1, keepdims=True)
    x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + norm.epsilon)
    x *= jnp.broadcast_to(norm.scale.astype(x.dtype), x.shape)
    return x if norm.bias is None else x + jnp.broadcast_to(norm.bias.astype(x.dtype), x.shape)
