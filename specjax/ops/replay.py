"""The state of a recurrent layer, which undoes a draft by replay.

A recurrent state cannot be written over, as a key can. So it is kept a few tokens behind the text,
and the inputs since then are kept in a ring, by position. A pass replays those that lie before its
own first token, which reads no weights, and saves the state only as far as the text is settled.
"""

from dataclasses import field, replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.ops.block import PADDING, Positions
from specjax.ops.caches import LayerState, read_rows, write_rows
from specjax.pytrees import pytree

UNDO = 20
"""The tokens that can be undone. It covers the widest round of "auto", which has 15 drafts."""


class Plan(NamedTuple):
    """What one pass does in each row. The first four are positions, and rise from `start`."""

    start: Int[Array, " batch"]
    """The stored state is the one before this position."""
    fold: Int[Array, " batch"]
    """The same, after the pass."""
    first: Int[Array, " batch"]
    """The block's first token. Those from `start` up to it are replayed."""
    end: Int[Array, " batch"]
    offset: Int[Array, " batch"]
    """The index of that token in the block, whose live tokens are consecutive."""
    fresh: Bool[Array, " batch"]
    """Whether the state starts from zero."""


@pytree
class Recurrence(LayerState):
    """The last inputs of a layer's convolution and, if it has one, its delta rule's state."""

    folded: Int[Array, " batch"]
    """How many tokens are in `states`, and so can no longer be undone."""
    settled: Int[Array, " batch"]
    """How many tokens have been committed. The next pass folds them in."""
    inputs: Float[Array, "batch ring channels"]
    records: Float[Array, "batch undo features"] | None
    states: Float[Array, "batch heads keys values"] | None
    backend: str = field(metadata={"static": True})

    reads_only_live = True

    @classmethod
    def empty(cls, batch: int, channels: int, taps: int, backend: str) -> Self:
        folded, settled = (jnp.zeros(batch, jnp.int32) for _ in range(2))
        inputs = jnp.zeros((batch, UNDO + taps - 1, channels), jnp.float32)
        return cls(folded, settled, inputs, None, None, backend)

    @property
    def earliest(self) -> Array:
        return self.folded

    def commit(self, kept: Positions) -> Self:
        ends = jnp.where(kept < PADDING, kept + 1, 0).max(-1).astype(jnp.int32)
        return replace(self, settled=jnp.where(ends > 0, ends, self.settled))

    def restarted(self) -> Self:
        return replace(self, folded=0 * self.folded, settled=0 * self.settled)

    def plan(self, positions: Positions) -> Plan:
        """A row that goes back too far, or skips ahead, starts afresh. An idle one does nothing."""
        live = positions < PADDING
        first = jnp.where(live.any(-1), positions.min(-1), self.folded).astype(jnp.int32)
        end = first + live.sum(-1, dtype=jnp.int32)
        is_apart = (first == 0) | (first < self.folded) | (first > self.folded + UNDO)
        start = jnp.where(fresh := is_apart & (end > first), first, self.folded)
        fold = jnp.maximum(jnp.clip(self.settled, start, first), end - UNDO)
        return Plan(start, fold, first, end, live.argmax(-1).astype(jnp.int32), fresh)

    def convolve(
        self, x: Float[Array, "batch tokens channels"], weights: Array, positions: Positions
    ) -> tuple[Array, Plan, Self]:
        """Begins a pass, with a causal convolution of each channel. `weights` has each one's taps.

        A row gets NaN if it goes back to before what is kept, or if its live tokens do not follow
        each other, since its result would be wrong.
        """
        plan, (_, ring, channels) = self.plan(positions), self.inputs.shape
        taps = weights.reshape(channels, -1).T
        before = plan.first[:, None] + jnp.arange(1 - len(taps), 0)[None]
        history = jnp.where(before[..., None] < 0, 0, read_rows(self.inputs, before % ring))
        joined, y = jnp.concatenate([history, x], 1), jnp.zeros_like(x)
        for tap, weight in enumerate(taps):
            at, offset = jnp.arange(x.shape[1])[None] + tap, plan.offset[:, None]
            at = jnp.where(at - offset < len(taps) - 1, at - offset, at)
            y += weight[None, None] * read_rows(joined, at)
        is_lost = (plan.first > 0) & (plan.first < self.folded)
        in_order = (plan.first - plan.offset)[:, None] + jnp.arange(x.shape[1])[None]
        is_lost |= ((positions < PADDING) & (positions != in_order)).any(-1)
        state = replace(
            self,
            folded=plan.fold,
            settled=jnp.where(plan.end > plan.first, plan.fold, self.settled),
            inputs=remember(self.inputs, x, positions, plan),
        )
        return jnp.where(is_lost[:, None, None], jnp.nan, y), plan, state


def remember(ring: Array, x: Array, positions: Positions, plan: Plan) -> Array:
    """Writes as many of a block's last tokens as a ring has room for."""
    size = ring.shape[1]
    is_kept = (positions < PADDING) & (positions >= plan.end[:, None] - size)
    return write_rows(ring, x, jnp.where(is_kept, positions % size, PADDING))
