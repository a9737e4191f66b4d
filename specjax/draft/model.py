"""A smaller model as the drafter."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.draft.protocol import Context, Drafter, Proposal, Span
from specjax.errors import ModelError, OptionError
from specjax.models import Model
from specjax.models.shortlist import for_drafting
from specjax.ops import PADDING


class DraftState(NamedTuple):
    cache: Any
    filled: Int[Array, " batch"]
    """How many positions of the cache hold committed tokens."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelDrafter:
    """Drafts by sampling a model one token at a time."""

    model: Model

    @property
    def layers(self) -> tuple[int, ...]:
        return ()

    def init(self, batch: int, capacity: int) -> DraftState:
        cache = self.model.init_cache(batch, min(capacity, self.model.context_length))
        return DraftState(cache, jnp.zeros(batch, jnp.int32))

    def prefill(self, state: DraftState, span: Span) -> DraftState:
        live = span.positions < self.model.context_length
        _, cache = self.model(span.tokens, jnp.where(live, span.positions, PADDING), state.cache)
        return DraftState(cache, state.filled + live.sum(-1, dtype=jnp.int32))

    def propose(self, state: DraftState, context: Context) -> tuple[Proposal, DraftState]:
        """Each pass is two tokens wide, since the last draft of a round that kept every draft is
        not in the cache yet. The first of the two is padding whenever it is."""
        lengths = context.lengths
        counts = jnp.clip(self.model.context_length - lengths + 1, 0, context.limits)

        def extend(carry: tuple[Array, DraftState], slot: Array) -> tuple[Any, Any]:
            pair, (cache, filled) = carry
            positions = (lengths + slot)[:, None] + jnp.array([[-2, -1]], jnp.int32)
            live = (positions >= filled[:, None]) & (slot < counts)[:, None]
            logits, cache = self.model(pair, jnp.where(live, positions, PADDING), cache)
            token, probs = context.sample(logits[:, 1], slot)
            state = DraftState(cache, filled + live.sum(-1, dtype=jnp.int32))
            return (jnp.stack([pair[:, 1], token], 1), state), (token, probs)

        last = jnp.maximum(lengths[:, None] + jnp.array([[-2, -1]], jnp.int32), 0)
        pair = jnp.take_along_axis(context.tokens, last, 1)
        slots = jnp.arange(context.num_draft, dtype=jnp.int32)
        (_, state), (tokens, probs) = lax.scan(extend, (pair, state), slots)
        return Proposal(tokens.T, probs.swapaxes(0, 1), counts), state

    def commit(self, state: DraftState, span: Span) -> DraftState:
        ends = jnp.where(span.positions < PADDING, span.positions + 1, 0).max(-1)
        return state._replace(filled=jnp.where(ends > 0, ends.clip(max=state.filled), state.filled))


def drafter(choice: object, target: object) -> Drafter | None:
    """The drafter for a target: a model drafts by sampling, and a `Drafter` stands for itself."""
    if isinstance(choice, Model):
        check_pair(target, choice)
        return ModelDrafter(for_drafting(choice))
    if isinstance(choice, ModelDrafter):
        check_pair(target, choice.model)
    if choice is None or isinstance(choice, Drafter):
        return choice
    raise OptionError(f"draft must be a model from specjax.load or a Drafter, not {choice!r}.")


def check_pair(target: Any, draft: Any) -> None:
    """Refuses a draft whose ids mean other tokens than the target's.

    Padded embeddings and tokens that only one of the two has are harmless.
    """
    mine, theirs = getattr(target, "tokenizer", None), getattr(draft, "tokenizer", None)
    if mine and theirs and (conflict := mine.conflict_with(theirs)):
        token, ours, other = conflict
        raise ModelError(
            f"{draft.name} cannot draft for {target.name}: their tokenizers differ (id {token} is "
            f"{ours!r} to the target and {other!r} to the draft). Use a draft of the same family."
        )
