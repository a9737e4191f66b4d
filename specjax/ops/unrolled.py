"""Attention in the training of a head, where every position drafts several slots at once.

In slot j, position t is the j-th step of a round that began at t - j. As in decoding, it sees slot
0 up to t - j, and then its own round: slot 1 at t - j + 1, and so on up to itself.
"""

import functools
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specjax.ops import xla
from specjax.ops.block import Mask
from specjax.ops.caches import Segments
from specjax.ops.definition import Attended, Attention, PerHead, Projections
from specjax.pytrees import pytree


@pytree
class SlotSegments(Segments):
    """`Segments` that also hold the keys and values of each earlier slot. Each call adds a slot."""

    keys: tuple[PerHead, ...] = ()
    values: tuple[PerHead, ...] = ()

    def _attend(self, new: Projections, mask: Mask, how: Attention) -> tuple[Attended, Self]:
        """`mask` is what each query would see if all were in slot 0."""
        (batch, _, tokens, size), slot = new.queries.shape, len(self.keys)
        keys, values = (*self.keys, new.keys), (*self.values, new.values)
        queries = (new.queries * how.scale).reshape(batch, self.kv_heads, -1, tokens, size)
        own = [
            [delayed(x, slot - i, 2)[:, :, None] for x in (keys[i], values[i])]
            for i in range(1, slot + 1)
        ]
        seen = mask & jnp.tri(tokens, k=-slot, dtype=bool)[None]
        far = self._product("bhgtd,bhsd->bhgts", queries, keys[0])
        far = jnp.where(seen[:, None, None], far, -jnp.inf)
        near = [(queries * key).sum(-1, keepdims=True) for key, _ in own]
        top = jax.lax.stop_gradient(jnp.stack([far.max(-1, keepdims=True), *near]).max(0))
        far, near = jnp.exp(far - top), [jnp.exp(score - top) for score in near]
        out = self._product("bhgts,bhsd->bhgtd", far, values[0])
        out += sum(weight * value for weight, (_, value) in zip(near, own, strict=True))
        out /= far.sum(-1, keepdims=True) + sum(near)
        out = out.reshape(batch, -1, tokens, size).swapaxes(1, 2).reshape(batch, tokens, -1)
        return out, replace(self, keys=keys, values=values)

    def _product(self, formula: str, a: Array, b: Array) -> Array:
        contract = functools.partial(jnp.einsum, formula)
        return xla.product(contract, a.astype(self.dtype), b.astype(self.dtype))


def delayed(x: Array, steps: int, axis: int = 1) -> Array:
    """Each position gets what lay some steps before it, or zero."""
    padded = jnp.pad(x, [(steps * (i == axis), 0) for i in range(x.ndim)])
    return jax.lax.slice_in_dim(padded, 0, x.shape[axis], axis=axis)
