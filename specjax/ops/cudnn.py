"""A GPU's cache for cuDNN's flash attention, which reads each row's live length."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.ops.caches import write_rows
from specjax.ops.flash import flash_attention
from specjax.ops.heads import PADDING, Heads, Mixed, Positions, split, visible
from specjax.ops.screening import FirstBad, none_bad, screen

_TILE = 128
"""A capacity is a multiple of the kernel's tile of keys, which also aligns the mask's rows."""


def objection(device: Any, size: int, dtype: DTypeLike, cap: float | None) -> str | None:
    """Why cuDNN cannot serve such heads on a device, if it cannot."""
    if device.platform != "gpu":
        return "it needs a GPU"
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not generation.isdecimal() or int(generation) < 8:
        return "it needs an NVIDIA GPU from Ampere on"
    if jnp.dtype(dtype) == jnp.float32:
        return "it needs bfloat16 or float16"
    if size % 8 or size > (widest := 128 if int(generation) == 8 else 256):
        return f"on this GPU it takes heads of 8n features up to {widest}, not {size}"
    return "it has no soft cap" if cap else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CudnnCache:
    """One layer's cache, in the order that the kernel reads."""

    keys: Float[Array, "batch capacity heads size"]
    values: Float[Array, "batch capacity heads size"]
    first_bad: FirstBad
    sharded: bool = field(default=False, metadata={"static": True})

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, size: int, dtype: DTypeLike, shards: int
    ) -> "CudnnCache":
        shape = batch, math.ceil(capacity / _TILE) * _TILE, heads, size
        keys, values = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
        return cls(keys, values, none_bad(batch, shards), shards > 1)

    @property
    def logical_axes(self) -> tuple[str | None, ...]:
        return "batch", None, "heads" if self.sharded else None

    def attend(
        self, qkv: Array, positions: Positions, heads: Heads, row: Array | None = None
    ) -> tuple[Mixed, "CudnnCache"]:
        """Given a `row`, the inputs are a batch of one, and are that row's."""
        tokens, (batch, capacity, kv_heads, size) = positions.shape[1], self.keys.shape
        at = jnp.where(positions < capacity, positions, 0)
        # A lone query sees all of its row's length. A block takes a mask, since `is_causal` would
        # align its first query with the first key. Any mask inside the block would do as well.
        alone = tokens == 1 and heads.window is None
        mask = None if alone else visible(at, jnp.arange(capacity)[None], heads.window)[:, None]
        parts = split(qkv, positions, kv_heads, size, heads)
        if row is not None:
            positions = jnp.where(jnp.arange(batch)[:, None] == row, positions, PADDING)
            parts = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape[1:])), parts)
        (queries, *new), first_bad = screen(parts, positions, self.first_bad, self.keys.dtype)
        keys = write_rows(self.keys, new[0], positions)
        values = write_rows(self.values, new[1], positions)
        lengths = jnp.where(positions < capacity, positions, 0).max(-1).astype(jnp.int32) + 1
        mixed = flash_attention(heads.scale, queries, keys, values, lengths, mask)
        mixed = (mixed if row is None else mixed[row]).reshape(len(qkv), tokens, -1)
        return mixed.astype(jnp.float32), CudnnCache(keys, values, first_bad, self.sharded)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneRow:
    """One row of a batch's cache, as the cache of a batch of one. Nothing is copied.

    The kernel takes whole arrays, so the other rows ask the same queries, of their first key only.
    """

    whole: CudnnCache
    row: Int[Array, ""]

    def attend(self, qkv: Array, positions: Positions, heads: Heads) -> tuple[Mixed, "OneRow"]:
        mixed, whole = self.whole.attend(qkv, positions, heads, self.row)
        return mixed, OneRow(whole, self.row)
