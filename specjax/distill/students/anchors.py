"""Which blocks a training pass drafts, laid end to end in each packed row."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax.distill.data.packing import Batch
from specjax.models.heads.dflash import DflashConfig
from specjax.ops import PADDING, Block

_WHOLE_SHARE, _SHORT_DRAFTS = 2 / 7, 2
"""Where no row sees a later one, only this share of the blocks is whole, and the others end after
so many drafts. The first slots decide most rounds, so this gives them half of the rows."""


class Blocks(NamedTuple):
    """Some anchors' blocks. The last two fields are the same in every packed row, and static."""

    anchors: Int[Array, "rows count"]
    """Places in the row. One that is no response's fills the shape, and counts for nothing."""
    block: np.ndarray
    """For each token of the blocks, which anchor's it is."""
    offset: np.ndarray
    """For each, how far it lies after its anchor."""

    @classmethod
    def of(cls, anchors: Array, sizes: list[int]) -> Self:
        offsets = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
        return cls(anchors, np.repeat(np.arange(len(sizes)), sizes), offsets)

    @classmethod
    def drawn(cls, config: DflashConfig, batch: Batch, count: int) -> Self:
        """So many anchors from each row, at random among the tokens that a response's follows."""
        assert batch.draws is not None
        anchors = jnp.argsort(jnp.where(batch.response, batch.draws, jnp.inf))[:, :count]
        count, size = anchors.shape[1], config.block_size
        is_causal = len(config.causal_layers) == config.layers
        whole = max(1, round(count * _WHOLE_SHARE)) if is_causal else count
        short = size - max(0, config.drafts - _SHORT_DRAFTS)
        return cls.of(anchors, [size] * whole + [short] * (count - whole))

    def inputs(self, config: DflashConfig, batch: Batch) -> Block:
        tokens, positions, live = (
            at(x, self.anchors)[:, self.block]
            for x in (batch.tokens, batch.positions, batch.response)
        )
        tokens = jnp.where(self.offset[None] == 0, tokens, config.mask_token)
        return Block(tokens, jnp.where(live, positions + self.offset[None], PADDING))


class Slots(NamedTuple):
    """The tokens of some blocks that draft."""

    tokens: np.ndarray
    """Their places among all the blocks' tokens."""
    slot: np.ndarray
    places: Int[Array, "rows slots"]
    """Where the token before each draft lies in the packed row, which is where its labels are."""
    counted: Bool[Array, "rows slots"]
    """Whether the draft is of a token in its anchor's own response."""

    @classmethod
    def of(cls, config: DflashConfig, blocks: Blocks, batch: Batch, most: int) -> Self:
        slot = blocks.offset - (not config.from_anchor)
        tokens = np.flatnonzero((slot >= 0) & (slot < most))
        anchors, length = blocks.anchors[:, blocks.block[tokens]], batch.tokens.shape[1]
        places = anchors + slot[tokens][None]
        counted = at(batch.response, anchors) & (places < length)
        counted &= at(batch.segments, places) == at(batch.segments, anchors)
        return cls(tokens, slot[tokens], places.clip(max=length - 1), counted)

    def reached(self, accepted: Float[Array, "rows slots"]) -> Float[Array, "rows slots"]:
        """The chance that all the drafts before each one in its block are accepted."""
        chance = self.counted.astype(jnp.float32)
        for back in range(1, self.slot.max() + 1):
            chance *= jnp.where(self.slot[None] >= back, jnp.roll(accepted, back, 1), 1)
        return chance


def at(x: Array, places: Int[Array, "rows count"]) -> Array:
    """Each packed row's entries at some of its places."""
    return jnp.asarray(x).at[jnp.arange(len(x))[:, None], places].get(mode="clip")
