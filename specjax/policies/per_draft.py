"""`auto` on a CPU or TPU: each draft is made, and then verified, only if it is expected to pay.

The draft in slot j adds a token if it and all before it are accepted. That chance, times what a
token has lately cost, is its value in seconds. Against it stand the seconds that it adds to the
round. Each choice is made from what was known before the draft was drawn, so the output is exact.

A block drafter is asked only whether its one pass pays. Its slots are then admitted in order, up to
the first that does not gain, as DSpark's scheduler does (arXiv 2607.05147).
"""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.draft.protocol import TYPICAL_ACCEPTANCE
from specjax.policies.costs import Costs, costs_at
from specjax.policies.learning import LearningPolicy
from specjax.policies.protocol import DraftSummary, Rows, TreeShape
from specjax.policies.trees import full_and_half
from specjax.pytrees import register_distinct

_SHARE_IN_A_BATCH = 0.8
"""A batch lasts as long as its unluckiest row, so only some of a row's gain shortens it. This is
the share for four rows of 40 tokens at an acceptance of a half, where drafting only just pays."""


@register_distinct
@dataclass(frozen=True, kw_only=True)
class PerDraftPolicy(LearningPolicy):
    @staticmethod
    def widths(max_drafts: int) -> tuple[int, ...]:
        return 0, max_drafts // 2, max_drafts

    @staticmethod
    def trees_for(size: int, max_drafts: int) -> tuple[TreeShape, ...]:
        return tuple(sorted(set(full_and_half(size, max_drafts))))

    @classmethod
    def start(cls, costs: Costs) -> Self:
        policy = super().start(costs)
        return replace(policy, verify_widths=cls.widths(policy.max_drafts))

    def should_draft(
        self, rows: Rows, confidence: Array, slot: Array, able: Array
    ) -> Bool[Array, " batch"]:
        """The rows share a step's cost, so it is taken for all of those that gain, or for none."""
        draft, verify = costs_at(self.costs, rows.lengths)
        known = self.pooled(rows)
        chances = known.calibrated(confidence, jnp.zeros_like(able))
        reached = jnp.where(jnp.arange(chances.shape[1])[None] < slot, chances, 1).prod(-1)
        acceptance = (known.accepted[:, 0].sum(-1) + TYPICAL_ACCEPTANCE) / (known.steps + 1)
        value = reached * acceptance * self._token_value(rows)
        values = jnp.broadcast_to(value[:, None], chances.shape)
        gains = _gains(values, acceptance, draft * self.costs.later, verify)
        gain = gains.take(slot, axis=1, mode="clip")
        wanted = able & (gain > 0) & ~self.is_opening(rows)
        return wanted & (gain.sum(where=wanted) > draft.sum(where=rows.running))

    def num_to_verify(self, rows: Rows, drafts: DraftSummary) -> Int[Array, " batch"]:
        draft, verify = costs_at(self.costs, rows.lengths)
        chances = self.pooled(rows).calibrated(drafts.confidence, drafts.costs_nothing)
        chances = jnp.where(drafts.forced, 1, chances)
        values = jnp.cumprod(chances, -1) * self._token_value(rows)[:, None]
        draft = jnp.where(drafts.costs_nothing, 0, draft * self.costs.later)
        gains = _gains(values, chances[:, 0], draft, verify)
        return jnp.cumprod((gains > 0) & ~self.is_opening(rows), -1).sum(-1, dtype=jnp.int32)

    def _token_value(self, rows: Rows) -> Float[Array, " batch"]:
        """The seconds that one more token in this round saves."""
        return self.seconds / self.tokens * jnp.where(rows.running.sum() > 1, _SHARE_IN_A_BATCH, 1)


@jax.vmap
def _gains(
    values: Float[Array, " k"], acceptance: Array, draft: Array, verify: Float[Array, " widths"]
) -> Float[Array, " k"]:
    """The seconds gained by verifying each slot, together with the best number of slots after it.

    A wider pass may cost much for its first draft and little for the rest. The later drafts are all
    given one `acceptance`, since their own confidence would tell of this slot's token.
    """
    slots, verify = jnp.arange(len(values)), verify[: len(values) + 1]
    later = slots[None] - slots[:, None]
    tokens = jnp.cumsum(jnp.where(later >= 0, acceptance ** jnp.maximum(later, 0), 0), -1)
    gains = values[:, None] * tokens - (verify[None, 1:] - verify[:-1, None]) - later * draft
    return jnp.where(later >= 0, gains, -jnp.inf).max(-1)
