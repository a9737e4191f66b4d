"""Attention on a TPU, through JAX's ragged paged kernel, which reads only the live pages."""

import math
from dataclasses import dataclass, field
from typing import Any, final

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

_PAGE = 128
_PAGES_AT_ONCE, _QUERIES_AT_ONCE = 4, 32


@final
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """One layer's cache. Each head's key lies beside its value, so a token is one row to write."""

    entries: Float[Array, "batch capacity 2*heads size"]
    sharded: bool = field(default=False, metadata={"static": True})

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, size: int, dtype: DTypeLike, sharded: bool
    ) -> "Pages":
        shape = batch, math.ceil(capacity / _PAGE) * _PAGE, 2 * heads, size
        return cls(jnp.zeros(shape, dtype), sharded)

    @property
    def logical_axes(self) -> tuple[str | None, ...]:
        return "batch", None, "heads" if self.sharded else None


def supports(kv_heads: int, size: int, dtype: DTypeLike) -> bool:
    """Whether one device's cache tiles as the kernel needs."""
    tiles = kv_heads in (1, 2, 4) or kv_heads % 8 == 0
    return tiles and size % 128 == 0 and jnp.dtype(dtype) == jnp.bfloat16


def attend(
    queries: Float[Array, "batch heads tokens size"],
    keys: Float[Array, "batch kv_heads tokens size"],
    values: Float[Array, "batch kv_heads tokens size"],
    positions: Int[Array, "batch tokens"],
    cache: Pages,
    **options: Any,
) -> tuple[Float[Array, "batch tokens width"], Pages]:
    """A row's live positions must be consecutive, as decoding's are. `options` are the kernel's."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    batch, capacity, *entry = cache.entries.shape
    live = positions < capacity
    new = jnp.stack([keys, values], 2).transpose(0, 3, 1, 2, 4).reshape(-1, *entry)
    spare = batch * capacity + jnp.arange(positions.size).reshape(positions.shape)
    at = jnp.where(live, capacity * jnp.arange(batch)[:, None] + positions, spare).ravel()
    flat = cache.entries.reshape(-1, *entry)
    flat = flat.at[at].set(new.astype(flat.dtype), mode="drop", unique_indices=True)

    # The kernel takes the live queries packed together, and at least one from each row.
    asked = live.at[:, 0].set(live[:, 0] | ~live.any(-1))
    order, pages = jnp.argsort(~asked.ravel(), stable=True), capacity // _PAGE
    mixed = ragged_paged_attention(
        queries.swapaxes(1, 2).reshape(-1, *queries.shape[1::2])[order].astype(flat.dtype),
        flat.reshape(-1, _PAGE, *entry),
        jnp.where(live, positions, 0).max(-1).astype(jnp.int32) + 1,
        jnp.arange(batch * pages, dtype=jnp.int32).reshape(batch, pages),
        jnp.pad(asked.sum(-1).cumsum(), (1, 0)).astype(jnp.int32),
        jnp.array([batch], jnp.int32),
        num_kv_pages_per_block=min(_PAGES_AT_ONCE, pages),
        num_queries_per_block=min(_QUERIES_AT_ONCE, math.ceil(positions.size / 8) * 8),
        **options,
    )
    mixed = mixed[jnp.argsort(order)].reshape(*positions.shape, -1).astype(jnp.float32)
    updated = Pages(flat.reshape(cache.entries.shape), cache.sharded)
    return jnp.where(live[..., None], mixed, 0), updated
