"""Attention on a TPU, through JAX's ragged paged kernel, which reads only the live pages."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.ops.caches import write_rows
from specjax.ops.heads import Heads, Mixed, Positions, split
from specjax.ops.screening import FirstBad, none_bad, screen

_PAGE = 128
_PAGES_AT_ONCE, _QUERIES_AT_ONCE = 4, 32
_LANES = 128
"""The kernel's heads are a multiple of a TPU's vector width."""


def objection(device: Any, size: int, dtype: DTypeLike, cap: float | None) -> str | None:
    """Why the kernel cannot serve such heads, if it cannot. Off a TPU it can still be exported."""
    return None if jnp.dtype(dtype) == jnp.bfloat16 else "it needs bfloat16"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """One layer's cache. Each head's key lies beside its value, so a token is one row to write.

    Narrow heads are packed side by side into one of the kernel's: two of 64 make one of 128. A
    query is zero outside its own head's lanes, so its scores are unchanged, and it takes those
    lanes of the result.
    """

    entries: Float[Array, "batch capacity 2*packs lanes"]
    first_bad: FirstBad
    kv_heads: int = field(metadata={"static": True})
    """The model's, on each device."""
    head_size: int = field(metadata={"static": True})
    sharded: bool = field(default=False, metadata={"static": True})

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, size: int, dtype: DTypeLike, shards: int
    ) -> "Pages":
        lanes, own = math.ceil(size / _LANES) * _LANES, heads // shards
        packs = math.ceil(own / (lanes // size))
        packs = 1 << (packs - 1).bit_length() if packs < 8 else math.ceil(packs / 8) * 8  # to tile
        shape = batch, math.ceil(capacity / _PAGE) * _PAGE, 2 * packs * shards, lanes
        return cls(jnp.zeros(shape, dtype), none_bad(batch, shards), own, size, shards > 1)

    @property
    def logical_axes(self) -> tuple[str | None, ...]:
        return "batch", None, "heads" if self.sharded else None

    def attend(self, qkv: Array, positions: Positions, heads: Heads) -> tuple[Mixed, "Pages"]:
        """A row's live positions must be consecutive, as decoding's are."""
        whole = split(qkv, positions, self.kv_heads, self.head_size, heads)
        parts, first_bad = screen(whole, positions, self.first_bad, self.entries.dtype)
        queries, keys, values = map(self._grouped, parts)
        own = jnp.eye(queries.shape[3], dtype=bool)[None, None, None, :, None, :, None]
        spread = self._in_lanes(jnp.where(own, queries[..., None, :], 0))
        new = self._in_lanes(jnp.stack([keys[..., 0, :], values[..., 0, :]], 3))
        entries = write_rows(self.entries, new, positions)
        mixed = _ragged(spread, entries, positions, heads)
        mixed = mixed[..., : queries.shape[3] * self.head_size]
        mixed = jnp.where(own, mixed.reshape(*queries.shape[:5], -1, self.head_size), 0).sum(-2)
        mixed = mixed.reshape(*positions.shape, -1)[..., : parts[0].shape[2] * self.head_size]
        return mixed.astype(jnp.float32), replace(self, entries=entries, first_bad=first_bad)

    def _grouped(self, x: Array) -> Float[Array, "batch tokens packs packed group size"]:
        """By pack, by key-value head within it, and by query within that. Spare heads are zero."""
        (batch, tokens, _, size), (*_, paired, lanes) = x.shape, self.entries.shape
        x = x.reshape(batch, tokens, self.kv_heads, -1, size)
        spare = paired // 2 * (lanes // size) - self.kv_heads
        x = jnp.pad(x, [(0, 0), (0, 0), (0, spare), (0, 0), (0, 0)])
        return x.reshape(batch, tokens, paired // 2, lanes // size, -1, size)

    def _in_lanes(self, x: Float[Array, "batch tokens ... packed size"]) -> Array:
        """As [batch, tokens, heads, lanes]."""
        x = x.reshape(*x.shape[:2], -1, x.shape[-2] * x.shape[-1])
        return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, self.entries.shape[-1] - x.shape[-1])])


def _ragged(queries: Array, entries: Array, positions: Positions, heads: Heads) -> Array:
    """The kernel takes the live queries packed together, and at least one from each row."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    batch, capacity, *entry = entries.shape
    live = positions < capacity
    asked = live.at[:, 0].set(live[:, 0] | ~live.any(-1))
    order, pages = jnp.argsort(~asked.ravel(), stable=True), capacity // _PAGE
    mixed = ragged_paged_attention(
        queries.reshape(-1, *queries.shape[2:])[order],
        entries.reshape(-1, _PAGE, *entry),
        jnp.where(live, positions, 0).max(-1).astype(jnp.int32) + 1,
        jnp.arange(batch * pages, dtype=jnp.int32).reshape(batch, pages),
        jnp.pad(asked.sum(-1).cumsum(), (1, 0)).astype(jnp.int32),
        jnp.array([batch], jnp.int32),
        sm_scale=heads.scale,
        sliding_window=heads.window,
        soft_cap=heads.cap,
        num_kv_pages_per_block=min(_PAGES_AT_ONCE, pages),
        num_queries_per_block=min(_QUERIES_AT_ONCE, math.ceil(positions.size / 8) * 8),
    )
    return jnp.where(live[..., None, None], mixed[jnp.argsort(order)].reshape(queries.shape), 0)
