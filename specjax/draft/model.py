"""A smaller model as the drafter."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int, PyTree

from specjax import ops
from specjax.draft.growth import Expansion, Level, TreeContext, around_a_chain, grow
from specjax.draft.protocol import Context, Proposal, Span, Unrolled
from specjax.draft.steps import from_the_end, one_by_one, starting
from specjax.draft.tree import Tree
from specjax.models import Model, Pretrained, as_target
from specjax.models.protocol import unwrapped
from specjax.models.shortlist import Trimmed
from specjax.ops import PADDING
from specjax.pytrees import pytree

_CATCH_UP = 32
"""Tokens read in one pass by a draft that has fallen behind: a few passes for a long pause."""
_WIDE_PASS, _CHEAP_TOKENS = 8, 128
"""With no loop to catch up in, the first pass reads at least 8 tokens of each row, as long as the
batch's total stays within 128, which a GPU reads in about the time of one."""


class DraftState(NamedTuple):
    cache: PyTree
    filled: Int[Array, " batch"]
    """How many positions of the cache hold committed tokens."""


@pytree
class ModelDrafter:
    """Drafts by sampling a model one token at a time. A round with no drafts costs it nothing."""

    model: Model
    layers = ()

    @property
    def _accepts_row_views(self) -> bool:
        return isinstance(unwrapped(self.model), Pretrained)

    def init(self, batch: int, capacity: int) -> DraftState:
        cache = self.model.init_cache(batch, min(capacity, self.model.context_length))
        return DraftState(cache, jnp.zeros(batch, jnp.int32))

    def prefill(self, state: DraftState, span: Span) -> DraftState:
        adjoins = span.positions.min(-1, keepdims=True) <= state.filled[:, None]
        live = adjoins & (span.positions < self.model.context_length)
        return self._read(state, span.tokens, jnp.where(live, span.positions, PADDING))[1]

    def propose(self, state: DraftState, context: Context) -> tuple[Proposal, DraftState]:
        draft = self._without_loops if isinstance(context, Unrolled) else self._with_loops
        return draft(*self._within_reach(state, context))

    def _propose_tree(self, state: DraftState, context: TreeContext) -> tuple[Tree, DraftState]:
        """No node stays in the cache, so the next round's first pass reads the kept path."""
        model = self.model if isinstance(self.model, Trimmed) else as_target(self.model)
        if model.why_no_trees:
            tree, state = around_a_chain(self, state, context)
            # The target may leave the chain that is in the cache, so none of it counts as read.
            return tree, state._replace(filled=jnp.minimum(state.filled, context.chain.lengths))
        state, chain = self._within_reach(state, context.chain)
        if not isinstance(chain, Unrolled):
            goals = jnp.where(chain.limits > 0, chain.lengths - _first_width(chain), 0)
            state = self._catch_up(state, chain.tokens, goals)
        logits, state, chain = self._first_pass(state, chain)

        def expand(cache: PyTree, level: Level) -> Expansion:
            output = model.read_block(level.block(chain.lengths - 1), cache)
            return Expansion(level.own(output.logits), output.cache)

        def first(cache: PyTree, _: Level) -> Expansion:
            return Expansion(logits[:, None], cache)

        tree, cache = grow(context._replace(chain=chain), expand, state.cache, first=first)
        return tree, state._replace(cache=cache)

    def _within_reach(self, state: DraftState, context: Context) -> tuple[DraftState, Context]:
        """Forgets what a row has rolled back, and drafts nothing past the model's context."""
        limits = jnp.clip(self.model.context_length - context.lengths + 1, 0, context.limits)
        state = state._replace(filled=jnp.clip(context.lengths - 1, 0, state.filled))
        return state, context._replace(limits=limits)

    def commit(self, state: DraftState, span: Span) -> DraftState:
        filled = jnp.minimum(_ends(span.positions, state), state.filled)
        return DraftState(ops.commit(state.cache, filled[:, None] - 1), filled)

    def _rewind(self, state: DraftState, length: ArrayLike) -> DraftState:
        return state._replace(filled=jnp.minimum(state.filled, length))

    def _with_loops(self, state: DraftState, context: Context) -> tuple[Proposal, DraftState]:
        """Each pass is two tokens wide, since the last draft of a round that kept every draft is
        not in the cache yet. The first of the two is padding whenever it is."""

        def predict(carry: PyTree, token: Array, position: Array, drafting: Array) -> PyTree:
            previous, state = carry
            pair = jnp.stack([previous, token], 1)
            positions = position[:, None] + jnp.array([[-1, 0]])
            live = (positions >= state.filled[:, None]) & drafting[:, None]
            logits, state = self._read(state, pair, jnp.where(live, positions, PADDING))
            return logits[:, 1], (token, state)

        goals = jnp.where(starting(context), context.lengths - 2, 0)
        carry = from_the_end(context, 2), self._catch_up(state, context.tokens, goals)
        drafts, (_, state) = one_by_one(context, predict, carry)
        return drafts, state

    def _without_loops(self, state: DraftState, context: Context) -> tuple[Proposal, DraftState]:
        def predict(state: DraftState, token: Array, position: Array, drafting: Array) -> PyTree:
            positions = jnp.where(drafting, position, PADDING)
            logits, state = self._read(state, token[:, None], positions[:, None])
            return logits[:, 0], state

        logits, state, context = self._first_pass(state, context)
        return one_by_one(context, predict, state, lambda state, *_: (logits, state))

    def _first_pass(self, state: DraftState, context: Context) -> tuple[Array, DraftState, Context]:
        """Reads all that the last round committed, whoever drafted it, for the first slot's logits.

        Only rounds with no drafter at all can leave a row further behind than that. It then gains
        a pass's width in each round, and drafts again once it has caught up.
        """
        lengths, width = context.lengths, _first_width(context)
        at = jnp.minimum(state.filled, lengths - width)[:, None] + jnp.arange(width)[None]
        unread = (at >= state.filled[:, None]) & (at < self.model.context_length)
        tokens = jnp.take_along_axis(context.tokens, at, 1, mode="clip")
        logits, state = self._read(state, tokens, jnp.where(unread, at, PADDING))
        limits = jnp.where(at[:, -1] == lengths - 1, context.limits, 0)
        return logits[:, -1], state, context._replace(limits=limits)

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


def _first_width(context: Context) -> int:
    return max(context.num_draft + 2, min(_WIDE_PASS, _CHEAP_TOKENS // len(context.lengths)))


def _ends(positions: Array, state: DraftState) -> Array:
    """One past each row's last position, or where its cache ends if it has none."""
    ends = jnp.where(positions < PADDING, positions + 1, 0).max(-1)
    return jnp.where(ends > 0, ends, state.filled).astype(jnp.int32)
