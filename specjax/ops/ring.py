"""The cache of a layer with a sliding window, which keeps only that window and a block."""

from dataclasses import field, replace
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.ops.block import PADDING, Block, Positions, in_ring
from specjax.ops.caches import LayerCache, OneRow, copy_whole_row
from specjax.ops.definition import Attended, Attention
from specjax.pytrees import pytree

_SPARE = 512
"""The room beside the window. It holds a chunk of a prompt, and is how far a row can go back."""
_MULTIPLE = 256
"""The CPU kernels sum over blocks of so many positions, and none may straddle the ring's end."""


def ring_size(window: int) -> int:
    return window + _SPARE + -(window + _SPARE) % _MULTIPLE


@pytree
class Ring(LayerCache):
    """A cache of any format, in which a position is stored at its remainder by the ring's size."""

    inner: Any
    written: Int[Array, " batch"]
    """One past the highest position that each row has held since it started."""
    window: int = field(metadata={"static": True})
    wraps: bool = field(metadata={"static": True})
    """False while the whole capacity fits. Such a cache can still grow into one that wraps."""

    @property
    def reads_only_live(self) -> bool:
        return self.inner.reads_only_live

    @property
    def _reach(self) -> int:
        """How far below `written` a token can lie and still find its whole window."""
        return ring_size(self.window) - self.window + 1

    @property
    def earliest(self) -> Array:
        return jnp.where(self.written > ring_size(self.window), self.written - self._reach, 0)

    def restarted(self) -> Self:
        return replace(self, written=0 * self.written)

    def row_view(self, row: Array) -> LayerCache | None:
        view = self.inner.row_view(row)
        return OneRow(self, row) if isinstance(view, OneRow) else view and self

    def copy_row(self, source: Array, row: Array, length: Array) -> Self:
        inner = self.inner.copy_row(source, row, jnp.minimum(length, ring_size(self.window)))
        return replace(self, inner=inner, written=copy_whole_row(self.written, source, row))

    def move(self, sources: Positions, targets: Positions) -> Self:
        size = ring_size(self.window) if self.wraps else None
        return replace(self, inner=self.inner.move(in_ring(sources, size), in_ring(targets, size)))

    def attend(
        self, qkv: Array, block: Block, how: Attention, *row: Array
    ) -> tuple[Attended, Self]:
        """Given a `row`, the inputs are a batch of one, and are that row's."""
        if self.wraps:
            how = how._replace(ring=ring_size(self.window))
            if qkv.shape[1] > self._reach:  # it would write over keys that its first tokens see
                raise ValueError(f"A ring takes {self._reach} tokens at most, not {qkv.shape[1]}.")
        attended, inner = self.inner.attend(qkv, block, how, *row)
        at = block.cache_indices
        first, end = at.min(-1), jnp.where(at < PADDING, at + 1, 0).max(-1).astype(jnp.int32)
        if row:
            is_own = jnp.arange(len(self.written)) == row[0]
            first, end = jnp.where(is_own, first, PADDING), jnp.where(is_own, end, 0)
        written = jnp.maximum(jnp.where(first == 0, 0, self.written), end)
        return attended, replace(self, inner=inner, written=written)
