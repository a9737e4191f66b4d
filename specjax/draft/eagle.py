"""An EAGLE-3 head as the drafter."""

from dataclasses import field, replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from specjax import ops
from specjax.draft.growth import Expansion, Level, TreeContext, around_a_chain, grow
from specjax.draft.protocol import Context, Proposal, Span
from specjax.draft.steps import one_by_one
from specjax.draft.tree import Tree
from specjax.models import Pretrained
from specjax.models.checking import check_weights
from specjax.models.heads import Head
from specjax.models.shortlist import over_vocabulary
from specjax.ops import PADDING, Block
from specjax.ops.caches import read_rows, write_rows
from specjax.pytrees import pytree


class EagleState(NamedTuple):
    cache: PyTree
    """Its entry at position i is made from token i + 1 and the target's hidden states at i."""
    mixed: Float[Array, "batch capacity width"]
    """The target's states as the head reads them. All are kept, since a row may roll back."""


@pytree
class EagleDrafter:
    """Drafts from the head's own states, and rereads committed tokens with the target's states."""

    head: Head
    embedding: ops.Weight
    layers: tuple[int, ...] = field(metadata={"static": True})

    _accepts_row_views = True

    @classmethod
    def of(cls, head: Head, target: Pretrained) -> "EagleDrafter":
        check_weights(head.name, head.config, head.weights, None)
        weights = dict(head.weights)
        embedding = weights.pop("embedding.weight", target.tensors()["embedding.weight"])
        layers = head.config.features_in(target.config)
        return cls(replace(head, weights=weights), embedding, layers)

    def init(self, batch: int, capacity: int) -> EagleState:
        mixed = jnp.zeros((batch, capacity, self.head.config.width), jnp.float32)
        return EagleState(self.head.init_cache(batch, capacity)[0], mixed)

    def prefill(self, state: EagleState, span: Span) -> EagleState:
        embedded = ops.take_rows(self.embedding, span.tokens)
        return self.head.placement.map_rows(_read, self.head, state, span, embedded)

    commit = prefill

    def propose(self, state: EagleState, context: Context) -> tuple[Proposal, EagleState]:
        def predict(carry: PyTree, tokens: Array, positions: Array, drafting: Array) -> PyTree:
            embedded = ops.take_rows(self.embedding, tokens[:, None])
            at = jnp.where(drafting, positions - 1, PADDING)[:, None]
            block = Block(tokens[:, None], at)
            carry = self.head.placement.map_rows(_step, self.head, embedded, block, *carry)
            return self._logits(carry[0], at < PADDING, context.vocab_size)[:, 0], carry

        context, before = _start(state, context)
        drafts, (_, cache) = one_by_one(context, predict, (before, state.cache))
        return drafts, state._replace(cache=cache)

    def _propose_tree(self, state: EagleState, context: TreeContext) -> tuple[Tree, EagleState]:
        """Each node starts from the state that the head made at its parent."""
        if self.head.attention == "pallas":  # which takes no mask
            return around_a_chain(self, state, context)
        chain, before = _start(state, context.chain)

        def expand(cache: PyTree, level: Level) -> Expansion:
            block = level.block(chain.lengths - 2)
            given = ops.take_rows(self.embedding, block.tokens), block, level.inherited, cache
            states, cache = self.head.placement.map_rows(_step, self.head, *given)
            own = level.own(states)
            return Expansion(self._logits(own, level.live, chain.vocab_size), cache, own)

        tree, cache = grow(context._replace(chain=chain), expand, state.cache, before)
        return tree, state._replace(cache=cache)

    def _logits(self, states: Array, live: Array, vocab_size: int) -> Array:
        logits = self.head.placement.map_rows(_own_logits, self.head, states, live)
        return over_vocabulary(logits, self.head.tokens, vocab_size)


def _start(state: EagleState, context: Context) -> tuple[Context, Array]:
    """The target's state before each newest token. It has read nothing of a row of one token."""
    context = context._replace(limits=jnp.where(context.lengths > 1, context.limits, 0))
    return context, read_rows(state.mixed, context.lengths[:, None] - 2)


def _read(head: Head, state: EagleState, span: Span, embedded: Array) -> EagleState:
    network, live = head.config.network(head.weights), span.positions < PADDING
    mixed = write_rows(state.mixed, network.mix(span.hidden, live), span.positions)
    at = jnp.where(live & (span.positions > 0), span.positions - 1, PADDING)
    return EagleState(network(embedded, read_rows(mixed, at), at, state.cache)[1], mixed)


def _step(head: Head, embedded: Array, block: Block, before: Array, cache: PyTree) -> PyTree:
    return head.config.network(head.weights).read(embedded, before, block, cache)


def _own_logits(head: Head, states: Array, live: Array) -> Array:
    return head.config.network(head.weights).logits(states, live)
