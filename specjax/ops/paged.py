"""Attention on a TPU, through JAX's ragged paged kernel, which reads only the live pages."""

import math
from dataclasses import field, replace
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.machine import Device
from specjax.mesh import Axes
from specjax.ops.block import Block, Positions
from specjax.ops.caches import CacheShape, LayerCache, write_rows
from specjax.ops.definition import Attended, Attention, split
from specjax.ops.nan_guard import FirstBad, empty_record, guard
from specjax.pytrees import pytree

_PAGE, _PAGES_AT_ONCE, _QUERIES_AT_ONCE = 128, 4, 32
"""The tokens in a page, and the pages and the queries in one step of the kernel."""
_SUBLANES, _LANES = 8, 128
"""The shape of a TPU's vector register, which the kernel's arrays must tile."""


def why_unsuited(device: Device, size: int, dtype: str, cap: float | None) -> str | None:
    """Why the kernel cannot serve such heads, if it cannot. Off a TPU it can still be exported."""
    return None if jnp.dtype(dtype) == jnp.bfloat16 else "it needs bfloat16"


@pytree
class Pages(LayerCache):
    """One layer's cache. Each head's key lies beside its value, so a token is one row to write.

    Narrow heads are packed side by side into one of the kernel's: two of 64 make one of 128. A
    query is zero outside its own head's lanes, so its scores are unchanged, and it takes those
    lanes of the result.
    """

    entries: Float[Array, "batch capacity 2*packs lanes"]
    first_bad: FirstBad
    kv_heads: int = field(metadata={"static": True})
    """How many of the model's key-value heads each device has."""
    head_size: int = field(metadata={"static": True})
    logical_axes: Axes = field(metadata={"static": True})

    @classmethod
    def empty(cls, shape: CacheShape) -> Self:
        size, own = shape.head_size, shape.heads // shape.shards
        lanes, capacity = size + -size % _LANES, shape.capacity + -shape.capacity % _PAGE
        packs = math.ceil(own / (lanes // size))
        # The kernel takes a power of two, or whole registers.
        packs = 1 << (packs - 1).bit_length() if packs < _SUBLANES else packs + -packs % _SUBLANES
        entries = jnp.zeros((shape.batch, capacity, 2 * packs * shape.shards, lanes), shape.dtype)
        return cls(entries, empty_record(shape), own, size, shape.axes(2))

    def attend(self, qkv: Array, block: Block, how: Attention) -> tuple[Attended, Self]:
        """A row's live positions must be consecutive, as decoding's are."""
        positions = block.chain_positions("The TPU's kernel (use attention='xla')")
        parts = split(qkv, positions, self.kv_heads, self.head_size, how)
        parts, first_bad = guard(parts, positions, self.first_bad, self.entries.dtype)
        queries, keys, values = map(self._grouped, parts)
        own = jnp.eye(queries.shape[3], dtype=bool)[None, None, None, :, None, :, None]
        spread = self._in_lanes(jnp.where(own, queries[..., None, :], 0))
        new = self._in_lanes(jnp.stack([keys[..., 0, :], values[..., 0, :]], 3))
        entries = write_rows(self.entries, new, positions)
        out = _ragged(spread, entries, positions, how)[..., : queries.shape[3] * self.head_size]
        out = jnp.where(own, out.reshape(*queries.shape[:5], -1, self.head_size), 0).sum(-2)
        out = out.reshape(*positions.shape, -1)[..., : parts.queries.shape[2] * self.head_size]
        return out.astype(jnp.float32), replace(self, entries=entries, first_bad=first_bad)

    def _grouped(self, x: Array) -> Float[Array, "batch tokens packs packed group size"]:
        """Splits the heads by pack, by key-value head and by query. Spare heads are zero."""
        (batch, tokens, _, size), (*_, paired, lanes) = x.shape, self.entries.shape
        x = x.reshape(batch, tokens, self.kv_heads, -1, size)
        spare = paired // 2 * (lanes // size) - self.kv_heads
        x = jnp.pad(x, [(0, 0), (0, 0), (0, spare), (0, 0), (0, 0)])
        return x.reshape(batch, tokens, paired // 2, lanes // size, -1, size)

    def _in_lanes(self, x: Float[Array, "batch tokens ... packed size"]) -> Array:
        """Joins each pack's heads into one of the kernel's: [batch, tokens, heads, lanes]."""
        x = x.reshape(*x.shape[:2], -1, x.shape[-2] * x.shape[-1])
        return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, self.entries.shape[-1] - x.shape[-1])])


def _ragged(queries: Array, entries: Array, positions: Positions, how: Attention) -> Array:
    """The kernel takes the live queries packed together, and at least one from each row."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    batch, capacity, *entry = entries.shape
    live = positions < capacity
    asked = live.at[:, 0].set(live[:, 0] | ~live.any(-1))
    order, pages = jnp.argsort(~asked.ravel(), stable=True), capacity // _PAGE
    out = ragged_paged_attention(
        queries.reshape(-1, *queries.shape[2:])[order],
        entries.reshape(-1, _PAGE, *entry),
        jnp.where(live, positions, 0).max(-1).astype(jnp.int32) + 1,
        jnp.arange(batch * pages, dtype=jnp.int32).reshape(batch, pages),
        jnp.pad(asked.sum(-1).cumsum(), (1, 0)).astype(jnp.int32),
        jnp.array([batch], jnp.int32),
        sm_scale=how.scale,
        sliding_window=how.window,
        soft_cap=how.cap,
        num_kv_pages_per_block=min(_PAGES_AT_ONCE, pages),
        num_queries_per_block=min(_QUERIES_AT_ONCE, positions.size + -positions.size % _SUBLANES),
    )
    return jnp.where(live[..., None, None], out[jnp.argsort(order)].reshape(queries.shape), 0)
