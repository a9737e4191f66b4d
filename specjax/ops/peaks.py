"""A maximum that never hides a NaN."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def peak(x: Float[Array, "*rows size"]) -> Float[Array, "*rows"]:
    """Each row's largest value, or infinity if it has a NaN, which some back ends would skip."""
    return jnp.where(jnp.isnan(x), jnp.inf, x).max(-1)
