"""A mixture of experts: each token goes through the few networks that its router chose.

All the experts' matrices are one, in which each has a run of rows. So they can be held in any
weight format, and a mesh that cuts the rows gives each device some whole experts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.mesh import MODEL
from specjax.ops import grouped, native
from specjax.ops.packed import PROLOGUES, Packed
from specjax.ops.pointwise import Activation, Norm, apply
from specjax.ops.weights import Weight

_TILE = 64
"""The most rows in a tile. Up to so many in a pass, each expert that they chose is one tile."""


class Mixture(NamedTuple):
    """residual + gain * the sum of weight * down(activation(up(norm(x)))), over chosen experts."""

    up: Weight
    down: Weight
    chosen: int
    normalized: bool
    """Whether the softmax is over the chosen experts' logits alone."""
    norm: Norm
    activation: Activation
    gain: float = 1.0
    up_bias: Array | None = None
    down_bias: Array | None = None
    scales: Float[Array, " experts"] | None = None
    """What each expert's weight is multiplied by."""


def mixture(
    how: Mixture,
    x: Float[Array, "*rows width"],
    logits: Float[Array, "*rows experts"],
    live: Bool[Array, "*rows"],
    residual: Float[Array, "*rows width"],
) -> Float[Array, "*rows width"]:
    """Only experts that a `live` row chose are read. The other rows' results are unspecified."""
    if isinstance(how.up, Packed):
        return _in_kernel(how, x, logits, live, residual)
    count, width = logits.shape[-1], x.shape[-1]
    experts, weights = route(logits.reshape(-1, count), how.chosen, how.normalized)
    weights = weights if how.scales is None else weights * how.scales[experts]
    held = how.down.shape[0] // width  # fewer than all only inside a mesh's `shard_map`
    experts -= lax.axis_index(MODEL) * held if held < count else 0
    rows = apply(how.norm, x).reshape(-1, width)
    y = _in_tiles(how, rows, jnp.where(live.reshape(-1, 1), experts, -1), weights, held)
    return residual + how.gain * (lax.psum(y, MODEL) if held < count else y).reshape(x.shape)


def route(
    logits: Float[Array, "rows experts"], chosen: int, normalized: bool
) -> tuple[Int[Array, "rows chosen"], Float[Array, "rows chosen"]]:
    """The experts with the largest logits, and their weights. A tie goes to the first.

    Each one's rank is counted, since `lax.top_k` would sort on a GPU.
    """
    keys, index = jnp.nan_to_num(logits), np.arange(logits.shape[-1], dtype=np.int32)
    ahead = jnp.where(
        (index[None] < index[:, None])[None],
        keys[:, None] >= keys[..., None],
        keys[:, None] > keys[..., None],
    )
    picks = ahead.sum(-1)[:, None] == np.arange(chosen)[None, :, None]
    experts = jnp.where(picks, index[None, None], 0).sum(-1, dtype=jnp.int32)
    if normalized:
        return experts, jax.nn.softmax(jnp.take_along_axis(logits, experts, -1))
    return experts, jnp.take_along_axis(jax.nn.softmax(logits), experts, -1)


def _in_tiles(how: Mixture, x: Array, experts: Array, weights: Array, held: int) -> Array:
    """Copies the rows into tiles that each have one expert. An expert out of range is skipped."""
    rows, size = len(x), min(len(x), _TILE)
    tiles = min(held, experts.size) + (experts.size // size if rows > size else 0)
    picks = experts[..., None] == jnp.arange(held)[None, None]
    arrived = jnp.cumsum(picks.any(1), 0, dtype=jnp.int32)
    taken = (arrived[-1] + size - 1) // size
    ends = jnp.cumsum(taken)
    places = jnp.where(picks, (size * (ends - taken)[None] + arrived - 1)[:, None], 0).sum(-1)
    is_used = picks.any(-1)
    spare = tiles * size + jnp.arange(experts.size).reshape(experts.shape)
    entries = jnp.zeros(tiles * size, jnp.int32).at[jnp.where(is_used, places, spare)]
    owners = entries.set(np.arange(rows, dtype=np.int32)[:, None], mode="drop", unique_indices=True)
    of_tile = (jnp.arange(tiles)[:, None] >= ends[None]).sum(-1, dtype=jnp.int32)
    of_tile = jnp.where(of_tile < held, of_tile, -1)

    def linear(x: Array, weight: Weight, bias: Array | None) -> Array:
        y = grouped.multiply(x, weight, of_tile, held)
        return y if bias is None else y + bias.reshape(held, 1, -1)[of_tile]

    hidden = linear(x[owners].reshape(tiles, size, -1), how.up, how.up_bias)
    y = linear(apply(how.activation, hidden), how.down, how.down_bias)
    each = weights[..., None] * y.reshape(tiles * size, -1)[places]
    return jnp.where(is_used[..., None], each, 0).sum(1)


def _in_kernel(how: Mixture, x: Array, logits: Array, live: Array, residual: Array) -> Array:
    up, down, count, width = how.up, how.down, logits.shape[-1], x.shape[-1]
    assert isinstance(up, Packed) and isinstance(down, Packed)
    hidden, (scale, epsilon) = down.shape[1], native.rms_operands(how.norm)
    shapes = (2 * count * hidden, width), (count * width, hidden)
    if (up.shape, down.shape) != shapes or how.chosen > count:
        raise ValueError(f"{count} experts cannot have matrices of {up.shape} and {down.shape}.")
    result = jax.ShapeDtypeStruct((*live.shape, width), jnp.float32)
    return jax.ffi.ffi_call("specjax_experts", result, vmap_method="sequential")(
        native.operand(x, *result.shape),
        native.operand(logits, *live.shape, count),
        live,
        up.checked_panels(),
        native.operand(up.scales, up.shape[0]),
        down.checked_panels(),
        native.operand(down.scales, down.shape[0]),
        native.operand(scale, width),
        native.operand(residual, *result.shape),
        native.operand(how.up_bias, up.shape[0]),
        native.operand(how.down_bias, down.shape[0]),
        native.operand(how.scales, count),
        isa=up.isa,
        up_format=up.format,
        down_format=down.format,
        hidden=np.int64(hidden),
        chosen=np.int64(how.chosen),
        normalized=how.normalized,
        activation=np.int32(PROLOGUES.index(how.activation)),
        epsilon=epsilon,
        gain=np.float32(how.gain),
    )
