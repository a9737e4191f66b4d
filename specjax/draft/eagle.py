"""An EAGLE-3 head as the drafter."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax import ops
from specjax.draft.protocol import Context, Proposal, Span
from specjax.draft.steps import one_by_one
from specjax.mesh import each_row
from specjax.models import Pretrained
from specjax.models.eagle import EagleHead
from specjax.models.shortlist import over_vocabulary
from specjax.ops import PADDING
from specjax.ops.caches import write_rows
from specjax.placement import platform_of


class EagleState(NamedTuple):
    cache: Any
    """Position i is of token i + 1, read with the state at i."""
    mixed: Float[Array, "batch capacity width"]
    """The target's states as the head reads them. All are kept, since a row may roll back."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EagleDrafter:
    """Drafts from its own states, and reads the kept tokens again with the target's."""

    head: EagleHead
    embedding: ops.Weight
    layers: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, head: EagleHead, target: Pretrained) -> "EagleDrafter":
        weights = dict(head.weights)
        embedding = weights.pop("embedding.weight", target.tensors()["embedding.weight"])
        layers = head.config.features_in(target.config)
        return cls(replace(head, weights=weights), embedding, layers)

    def init(self, batch: int, capacity: int) -> EagleState:
        mixed = jnp.zeros((batch, capacity, self.head.config.width), jnp.float32)
        return EagleState(self.head.init_cache(batch, capacity), mixed)

    def prefill(self, state: EagleState, span: Span) -> EagleState:
        embedded = ops.take_rows(self.embedding, span.tokens)
        return each_row(self.head.mesh, _read, self.head, state, span, embedded)

    commit = prefill

    def propose(self, state: EagleState, context: Context) -> tuple[Proposal, EagleState]:
        def predict(carry: Any, tokens: Array, positions: Array, going: Array) -> tuple[Array, Any]:
            embedded = ops.take_rows(self.embedding, tokens[:, None])
            at = jnp.where(going, positions - 1, PADDING)[:, None]
            logits, carry = each_row(self.head.mesh, _step, self.head, embedded, at, *carry)
            return over_vocabulary(logits[:, 0], self.head.tokens, context.vocab_size), carry

        # The target has read nothing of a row of one token.
        context = context._replace(limits=jnp.where(context.lengths > 1, context.limits, 0))
        before = _states_at(state.mixed, context.lengths[:, None] - 2)
        drafts, (_, cache) = one_by_one(
            context, predict, (before, state.cache), platform_of(self.head)
        )
        return drafts, state._replace(cache=cache)


def _read(head: EagleHead, state: EagleState, span: Span, embedded: Array) -> EagleState:
    network, live = head.module(), span.positions < PADDING
    mixed = write_rows(state.mixed, network.mix(span.hidden, live), span.positions)
    at = jnp.where(live & (span.positions > 0), span.positions - 1, PADDING)
    return EagleState(network(embedded, _states_at(mixed, at), at, state.cache)[1], mixed)


def _step(head: EagleHead, embedded: Array, at: Array, before: Array, cache: Any) -> Any:
    network = head.module()
    after, cache = network(embedded, before, at, cache)
    return network.logits(after, at < PADDING), (after, cache)


def _states_at(mixed: Array, positions: Array) -> Array:
    return jax.vmap(lambda row, at: row.take(at, axis=0, mode="clip"))(mixed, positions)
