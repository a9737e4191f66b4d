"""cuDNN's flash attention, and XLA's where JAX's binding of that refuses a transformation."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.ops import flash_decoding, transformable


def flash_attention(
    scale: float,
    queries: Float[Array, "batch tokens heads size"],
    keys: Float[Array, "batch capacity kv_heads size"],
    values: Float[Array, "batch capacity kv_heads size"],
    lengths: Int[Array, " batch"],
    mask: Bool[Array, "#batch 1 tokens capacity"] | None,
) -> Float[Array, "batch tokens heads size"]:
    """Attends to the keys that lie within each row's length and that the mask shows."""
    arrays, plain = (queries, keys, values, lengths, mask), functools.partial(by_jax, "xla", scale)
    if queries.dtype == jnp.float32:  # a model that was cast after it was loaded
        return plain(*arrays)
    is_round = mask is not None and queries.shape[1] <= flash_decoding.MOST_QUERIES
    attend = flash_decoding.attend if is_round else functools.partial(by_jax, "cudnn")
    return transformable.call(functools.partial(attend, scale), plain, *arrays)


def by_jax(
    implementation: Literal["xla", "cudnn"],
    scale: float,
    queries: Array,
    keys: Array,
    values: Array,
    lengths: Array,
    mask: Array | None,
) -> Array:
    """As `flash_attention`."""
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=mask,
        scale=scale,
        query_seq_lengths=jnp.full_like(lengths, queries.shape[1]),
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )
