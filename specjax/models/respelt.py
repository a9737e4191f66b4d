"""A draft model with another tokenizer, presented as a model over the target's vocabulary.

It proposes only the tokens that both vocabularies have, which is token-level intersection (Timor et
al., arXiv 2502.05202). The sampler normalises over those, so q is what was really drawn from. Any
other token of the text reaches the draft in its own spelling, as several pieces.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from specjax import ops
from specjax.models.model import Logits
from specjax.models.protocol import Model, Wrapper
from specjax.ops import PADDING
from specjax.ops.block import Positions, Tokens
from specjax.ops.caches import LayerState, copy_whole_row, read_rows, write_rows
from specjax.pytrees import pytree
from specjax.text.respelling import NONE, Respelling

_PIECES_PER_TOKEN = 2
"""The draft's room for each token of the target's. English needs about 1.1. A row that has filled
its room gets no more drafts."""
_ONE_PASS = 17
"""So many tokens are read in one pass that has room for the longest spellings. It covers every
round of "auto", so only a prompt or a draft that has fallen behind runs a loop."""


@pytree
class RespeltCache(LayerState):
    """The draft's cache, and where each of the target's tokens ends in it."""

    inner: PyTree
    ends: Int[Array, "batch capacity"]

    @property
    def reads_only_live(self) -> bool:
        return ops.reads_only_live(self.inner)

    def restarted(self) -> Self:
        return replace(self, inner=ops.restarted(self.inner))

    def row_view(self, row: Array) -> "RespeltCache":
        own = ops.take_row(self, row)
        return replace(own, inner=ops.lend_row(self.inner, own.inner, row))

    def copy_row(self, source: Array, row: Array, length: Array) -> Self:
        pieces = self.ends[source, jnp.maximum(length - 1, 0)]
        inner = ops.copy_row(self.inner, source, row, pieces)
        return replace(self, inner=inner, ends=copy_whole_row(self.ends, source, row))


@pytree
class Respelt(Wrapper[Model]):
    """A row's live tokens must be consecutive, as a drafter's are."""

    table: Respelling

    @property
    def vocab_size(self) -> int:
        return len(self.table.twins)

    def init_cache(self, batch: int, capacity: int) -> RespeltCache:
        inner = self.model.init_cache(batch, self._room(capacity))
        return RespeltCache(inner, jnp.zeros((batch, capacity), jnp.int32))

    def __call__(
        self, tokens: Tokens, positions: Positions, cache: RespeltCache
    ) -> tuple[Logits, RespeltCache]:
        pieces, first = self._pieces(tokens, positions), positions.min(-1, keepdims=True)
        start = jnp.where(first > 0, read_rows(cache.ends, first - 1), 0)
        counts = jnp.cumsum(pieces != NONE, -1, dtype=jnp.int32)
        packed = write_rows(
            jnp.zeros_like(pieces), pieces, jnp.where(pieces != NONE, counts - 1, PADDING)
        )
        ends = counts.reshape(*tokens.shape, -1)[..., -1]
        room = self._room(cache.ends.shape[1])
        logits, inner = self._read(packed, start, ends, room, cache.inner)
        twins = jnp.asarray(self.table.twins)
        logits = logits.take(twins, axis=-1, mode="clip")
        logits = jnp.where(
            (twins != NONE)[None, None] & (start + ends <= room)[..., None], logits, -jnp.inf
        )
        return logits, RespeltCache(inner, write_rows(cache.ends, start + ends, positions))

    def _room(self, capacity: int) -> int:
        return min(_PIECES_PER_TOKEN * capacity, self.model.context_length)

    def _pieces(self, tokens: Tokens, positions: Positions) -> Int[Array, "batch pieces"]:
        """The spellings side by side, each after a place for the draft's start token."""
        spelt = jnp.asarray(self.table.pieces).take(tokens, axis=0, mode="clip")
        needs_start = (positions == 0) & (spelt[..., -1] != self.table.start)
        start = jnp.where(needs_start, self.table.start, NONE)[..., None]
        pieces = jnp.where((positions < PADDING)[..., None], jnp.dstack([start, spelt]), NONE)
        return pieces.reshape(len(tokens), -1)

    def _read(
        self, pieces: Array, start: Array, ends: Array, room: int, cache: PyTree
    ) -> tuple[Array, PyTree]:
        """The draft's logits after the last piece of each token. `ends` count from the `start`."""
        tokens, total = ends.shape[1], jnp.minimum(ends[:, -1:], room - start)
        width = pieces.shape[1] if tokens <= _ONE_PASS else tokens

        def read(turn: Array | int, carry: PyTree) -> PyTree:
            at, last = (
                turn * width + jnp.arange(width, dtype=jnp.int32)[None],
                ends - 1 - turn * width,
            )
            own = lax.dynamic_slice_in_dim(pieces, turn * width, width, 1)
            earlier, cache = carry
            logits, cache = self.model(own, jnp.where(at < total, start + at, PADDING), cache)
            return jnp.where((last >= 0)[..., None], read_rows(logits, last), earlier), cache

        carry = jnp.zeros((*ends.shape, self.model.vocab_size), jnp.float32), cache
        if tokens <= _ONE_PASS:
            return read(0, carry)
        return lax.fori_loop(jnp.int32(0), (total.max() + width - 1) // width, read, carry)


def shared_tokens(drafter: PyTree) -> Bool[Array, " vocab"] | None:
    """Which of the target's tokens a drafter's model has too, if it has another tokenizer."""
    parts = jax.tree.leaves(drafter, lambda part: isinstance(part, Respelt))
    return next((part.table.twins != NONE for part in parts if isinstance(part, Respelt)), None)
