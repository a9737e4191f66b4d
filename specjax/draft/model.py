"""A smaller model as the drafter."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.draft.protocol import Context, Proposal, Span
from specjax.models import Model
from specjax.ops import PADDING

_CATCH_UP = 32
"""Tokens read in one pass by a draft that has fallen behind."""


class DraftState(NamedTuple):
    cache: Any
    filled: Int[Array, " batch"]
    """How many positions of the cache hold committed tokens."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelDrafter:
    """Drafts by sampling a model one token at a time. A round with no drafts costs it nothing."""

    model: Model

    @property
    def layers(self) -> tuple[int, ...]:
        return ()

    def init(self, batch: int, capacity: int) -> DraftState:
        cache = self.model.init_cache(batch, min(capacity, self.model.context_length))
        return DraftState(cache, jnp.zeros(batch, jnp.int32))

    def prefill(self, state: DraftState, span: Span) -> DraftState:
        joins = span.positions.min(-1, keepdims=True) <= state.filled[:, None]
        live = joins & (span.positions < self.model.context_length)
        return self._read(state, span.tokens, jnp.where(live, span.positions, PADDING))[1]

    def propose(self, state: DraftState, context: Context) -> tuple[Proposal, DraftState]:
        """Each pass is two tokens wide, since the last draft of a round that kept every draft is
        not in the cache yet. The first of the two is padding whenever it is."""
        lengths, shape = context.lengths, (len(context.lengths), context.num_draft)
        limits = jnp.clip(self.model.context_length - lengths + 1, 0, context.limits)
        offsets = jnp.array([[-2, -1]], jnp.int32)

        def extend(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            slot, going, pair, drafts, state = carry
            positions = (lengths + slot)[:, None] + offsets
            live = (positions >= state.filled[:, None]) & going[:, None]
            logits, state = self._read(state, pair, jnp.where(live, positions, PADDING))
            token, q = context.sample(logits[:, 1], drafts.tokens, slot)
            confidence = drafts.confidence.at[:, slot].set(_confidence(logits[:, 1]))
            tokens, probs = drafts.tokens.at[:, slot].set(token), drafts.probs.at[:, slot].set(q)
            drafts = Proposal(tokens, probs, drafts.counts + going, confidence)
            going = context.worth(confidence, slot + 1, going & (slot + 1 < limits))
            return slot + 1, going, jnp.stack([pair[:, 1], token], 1), drafts, state

        probs, unknown = (jnp.zeros(s, jnp.float32) for s in ((*shape, context.vocab_size), shape))
        drafts = Proposal(jnp.zeros(shape, jnp.int32), probs, jnp.zeros_like(limits), unknown)
        going = context.worth(unknown, first := jnp.int32(0), limits > 0)
        state = state._replace(filled=jnp.clip(lengths - 1, 0, state.filled))
        state = self._catch_up(state, context.tokens, jnp.where(going, lengths - 2, 0))
        pair = jnp.take_along_axis(context.tokens, jnp.maximum(lengths[:, None] + offsets, 0), 1)
        carry = first, going, pair, drafts, state
        *_, drafts, state = lax.while_loop(lambda carry: carry[1].any(), extend, carry)
        return drafts, state

    def commit(self, state: DraftState, span: Span) -> DraftState:
        return state._replace(filled=jnp.minimum(_ends(span.positions, state), state.filled))

    def _catch_up(self, state: DraftState, tokens: Array, goals: Array) -> DraftState:
        """Reads the tokens of the rounds that it sat out."""

        def read(state: DraftState) -> DraftState:
            at = state.filled[:, None] + jnp.arange(_CATCH_UP, dtype=jnp.int32)[None]
            missed = jnp.take_along_axis(tokens, at, 1, mode="clip")
            return self._read(state, missed, jnp.where(at < goals[:, None], at, PADDING))[1]

        return lax.while_loop(lambda state: (state.filled < goals).any(), read, state)

    def _read(self, state: DraftState, tokens: Array, positions: Array) -> tuple[Array, DraftState]:
        logits, cache = self.model(tokens, positions, state.cache)
        return logits, DraftState(cache, _ends(positions, state))


def _ends(positions: Array, state: DraftState) -> Array:
    """One past each row's last position, or where its cache ends if it has none."""
    ends = jnp.where(positions < PADDING, positions + 1, 0).max(-1)
    return jnp.where(ends > 0, ends, state.filled).astype(jnp.int32)


def _confidence(logits: Array) -> Array:
    """A draft that is sure of itself is usually kept, and an unsure one still sometimes."""
    return 0.25 + 0.73 * jnp.exp(logits.max(-1) - jax.nn.logsumexp(logits, -1))
