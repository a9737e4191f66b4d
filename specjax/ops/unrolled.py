"""Attention in the training of a head, where every position drafts several slots at once.

In slot j, position t is the j-th step of a round that began at t - j. As in decoding, it sees slot
0 up to t - j, and then its own round: slot 1 at t - j + 1, and so on up to itself.
"""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from specjax.ops import xla
from specjax.ops.caches import Segments
from specjax.ops.heads import PerHead


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unrolled(Segments):
    """Also holds the keys and the values of each earlier slot."""

    slots: tuple[tuple[Array, Array], ...] = ()


def delayed(x: Array, steps: int, axis: int = 1) -> Array:
    """Each position gets what lay some steps before it, or zero."""
    padded = jnp.pad(x, [(steps * (i == axis), 0) for i in range(x.ndim)])
    return jax.lax.slice_in_dim(padded, 0, x.shape[axis], axis=axis)


def attend(
    queries: PerHead,
    keys: PerHead,
    values: PerHead,
    visible: Bool[Array, "batch t t"],
    cache: Unrolled,
) -> tuple[Float[Array, "batch tokens width"], Unrolled]:
    """The queries are scaled. `visible` is what each would see if all were in slot 0."""
    (batch, _, tokens, size), slot = queries.shape, len(cache.slots)
    cache = replace(cache, slots=(*cache.slots, (keys, values)))
    queries = queries.reshape(batch, keys.shape[1], -1, tokens, size)
    own = [
        [delayed(x, slot - i, 2)[:, :, None] for x in cache.slots[i]] for i in range(1, slot + 1)
    ]

    def product(formula: str, *parts: Array) -> Array:
        narrow = (part.astype(cache.dtype) for part in parts)
        return xla.product(functools.partial(jnp.einsum, formula), *narrow)

    seen = visible & jnp.tri(tokens, k=-slot, dtype=bool)[None]
    far = product("bhgtd,bhsd->bhgts", queries, cache.slots[0][0])
    far = jnp.where(seen[:, None, None], far, -jnp.inf)
    near = [(queries * key).sum(-1, keepdims=True) for key, _ in own]
    top = jax.lax.stop_gradient(jnp.stack([far.max(-1, keepdims=True), *near]).max(0))
    far, near = jnp.exp(far - top), [jnp.exp(score - top) for score in near]
    mixed = product("bhgts,bhsd->bhgtd", far, cache.slots[0][1])
    mixed += sum(weight * value for weight, (_, value) in zip(near, own, strict=True))
    mixed /= far.sum(-1, keepdims=True) + sum(near)
    return mixed.reshape(batch, -1, tokens, size).swapaxes(1, 2).reshape(batch, tokens, -1), cache
