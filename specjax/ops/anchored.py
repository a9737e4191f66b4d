"""Attention in the training of a block drafter, where the blocks of many anchors share one pass.

As in decoding, a block sees its own sequence below its anchor, and itself. It sees no other block.
"""

from dataclasses import field, replace
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.ops import definition
from specjax.ops.block import PADDING, Block, visible
from specjax.ops.caches import LayerCache
from specjax.ops.definition import Attended, Attention, PerHead, Projections, split
from specjax.pytrees import pytree


@pytree
class Anchored(LayerCache):
    """Stands in for a cache. `store` takes packed rows, and `attend` their blocks end to end."""

    segments: Int[Array, "batch length"]
    """Equal for the tokens of one sequence."""
    positions: Int[Array, "batch length"]
    kv_heads: int = field(metadata={"static": True})
    head_size: int = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})
    keys: PerHead | None = None
    values: PerHead | None = None
    anchors: Int[Array, "batch tokens"] | None = None
    """For each token of the blocks, the place of its anchor in the packed row."""

    def store(self, kv: Array, block: Block, how: Attention, *_: Array) -> Self:
        new = self._split(self._with_queries(kv), block, how)
        return replace(self, keys=new.keys, values=new.values)

    def attend(self, qkv: Array, block: Block, how: Attention) -> tuple[Attended, Self]:
        assert self.keys is not None and self.values is not None and self.anchors is not None
        new, anchors = self._split(qkv, block, how), self.anchors
        sequence = jnp.take_along_axis(self.segments, anchors, 1)
        context = jnp.arange(self.segments.shape[1])[None, None] < anchors[..., None]
        context &= self.segments[:, None] == sequence[..., None]
        context &= visible(block.positions, self.positions, how.window)
        own = block.among_itself(how.window) & (anchors[:, None] == anchors[..., None])
        own |= block.positions[..., None] >= PADDING  # or padding's softmax would be NaN
        pieces = (self.keys, new.keys), (self.values, new.values)
        return definition.attend(new.queries, *pieces, jnp.dstack([context, own]), how), self

    def _split(self, qkv: Array, block: Block, how: Attention) -> Projections:
        queries, *stored = split(qkv, block.positions, self.kv_heads, self.head_size, how)
        return Projections(queries, *(x.astype(self.dtype) for x in stored))
