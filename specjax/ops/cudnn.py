"""A GPU's cache for cuDNN's flash attention, which reads each row's live length."""

import math
from dataclasses import field, replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from specjax.machine import Device
from specjax.mesh import Axes
from specjax.ops.block import PADDING, Block, Positions, held, in_ring, visible
from specjax.ops.caches import CacheShape, LayerCache, OneRow, read_rows, write_rows
from specjax.ops.definition import Attended, Attention, split
from specjax.ops.flash import flash_attention
from specjax.ops.flash_decoding import TILE
from specjax.ops.nan_guard import FirstBad, empty_record, guard
from specjax.pytrees import pytree

_AMPERE = 8
"""The major compute capability of the oldest GPUs that the kernel runs on."""
_LONG = 1024
"""A prompt is read in place if the capacity is at least this many times the batch. That costs a
little for each other row, and saves allocating, clearing and copying a whole row."""


def why_unsuited(device: Device, size: int, dtype: str, cap: float | None) -> str | None:
    """Why cuDNN cannot serve such heads on a device, if it cannot."""
    if device.platform != "gpu":
        return "it needs a GPU"
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not generation.isdecimal() or int(generation) < _AMPERE:
        return "it needs an NVIDIA GPU from Ampere on"
    if jnp.dtype(dtype) == jnp.float32:
        return "it needs bfloat16 or float16"
    widest = 128 if int(generation) == _AMPERE else 256
    if size % 8 or size > widest:
        return f"on this GPU it takes heads of 8n features up to {widest}, not {size}"
    return "it has no soft cap" if cap else None


@pytree
class CudnnCache(LayerCache):
    """One layer's cache, in the order that the kernel reads."""

    keys: Float[Array, "batch capacity heads size"]
    values: Float[Array, "batch capacity heads size"]
    first_bad: FirstBad
    logical_axes: Axes = field(metadata={"static": True})

    reads_only_live = True

    @classmethod
    def empty(cls, shape: CacheShape) -> Self:
        sizes = shape.batch, math.ceil(shape.capacity / TILE) * TILE, shape.heads, shape.head_size
        keys, values = jnp.zeros(sizes, shape.dtype), jnp.zeros(sizes, shape.dtype)
        return cls(keys, values, empty_record(shape), shape.axes(2))

    def row_view(self, row: Array) -> LayerCache | None:
        if len(self.keys) == 1:
            return self
        return OneRow(self, row) if self.keys.shape[1] >= _LONG * len(self.keys) else None

    def attend(
        self, qkv: Array, block: Block, how: Attention, row: Array | None = None
    ) -> tuple[Attended, Self]:
        """Given a `row`, the inputs are a batch of one, and are that row's.

        The kernel takes whole arrays, so the other rows ask the same queries, of their first key.
        """
        positions = block.cache_indices
        tokens, (batch, capacity, kv_heads, size) = positions.shape[1], self.keys.shape
        limit = PADDING if how.ring else capacity
        at = jnp.where(positions < limit, positions, PADDING if how.ring else 0)
        # A lone query sees all of its row's length. A block takes a mask, since `is_causal` would
        # align its first query with the first key.
        alone = tokens == 1 and how.window is None
        mask = None if alone else visible(at, held(at, capacity, how.ring), how.window)[:, None]
        mask = mask if block.is_chain else block.sees(capacity, how.window, how.ring)[:, None]
        new = split(qkv, block.positions, kv_heads, size, how)
        if row is not None:
            positions = jnp.where(jnp.arange(batch)[:, None] == row, positions, PADDING)
            new = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape[1:])), new)
        among = None if block.is_chain else block.among_itself(None)
        new, first_bad = guard(new, positions, self.first_bad, self.keys.dtype, among)
        keys = _write(self.keys, new.keys, in_ring(positions, how.ring))
        values = _write(self.values, new.values, in_ring(positions, how.ring))
        last = jnp.where(positions < limit, positions, 0).max(-1).astype(jnp.int32)
        lengths = jnp.minimum(last + 1, capacity)
        out = self.kernel(how.scale, new.queries, keys, values, lengths, mask)
        out = (out if row is None else out[row]).reshape(len(qkv), tokens, -1)
        return out.astype(jnp.float32), replace(self, keys=keys, values=values, first_bad=first_bad)

    def move(self, sources: Positions, targets: Positions) -> Self:
        keys, values = (_write(x, read_rows(x, sources), targets) for x in (self.keys, self.values))
        return replace(self, keys=keys, values=values)

    def kernel(self, scale: float, queries: Array, keys: Array, *others: PyTree) -> Array:
        """As `flash_attention`."""
        return flash_attention(scale, queries, keys, *others)


def _write(buffer: Array, new: Array, at: Positions) -> Array:
    """A lone entry gets a second that is dropped, or XLA would take two kernels to write it."""
    if at.size == 1:
        new, at = new.repeat(2, 1), jnp.pad(at, ((0, 0), (0, 1)), constant_values=PADDING)
    return write_rows(buffer, new, at)
