"""`auto` on a GPU: the number of drafts is chosen before the round begins.

A choice inside the round would need a loop, whose test the host waits for, or a conditional, which
XLA may copy the caches through. So a round has one of a few fixed widths. Nothing that a round
draws bears on its width, so the output is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.draft.protocol import TYPICAL_ACCEPTANCE
from specjax.policies.costs import Costs, chain_seconds
from specjax.policies.learning import LearningPolicy
from specjax.policies.protocol import DraftSummary, Outcome, Rows, TreeShape
from specjax.policies.trees import full_and_half
from specjax.pytrees import register_distinct


@register_distinct
@dataclass(frozen=True, kw_only=True)
class PerRoundPolicy(LearningPolicy):
    @staticmethod
    def widths(max_drafts: int) -> tuple[int, ...]:
        """A round takes as many draft steps as it is wide, so it has a finer choice."""
        return 0, max_drafts // 4, max_drafts // 2, max_drafts

    @staticmethod
    def trees_for(size: int, max_drafts: int) -> tuple[TreeShape, ...]:
        """Levels cost more than nodes here, so there is also a broad and shallow one."""
        full, half = full_and_half(size, max_drafts)
        return tuple(sorted({half, (size, half[1]), full}))

    @classmethod
    def start(cls, costs: Costs) -> Self:
        policy = super().start(costs)
        return replace(policy, draft_widths=cls.widths(policy.max_drafts))

    def choose_width(self, rows: Rows, widths: Sequence[int]) -> Int[Array, ""]:
        """The width that gives the running rows the most tokens a second.

        With acceptance a, a round of k drafts gives 1 + a + ... + a^k tokens (Leviathan et al.,
        2023). Each row's a starts at a typical value, and returns to it as the evidence fades.
        """
        running, k = rows.running[:, None], jnp.array(widths)
        acceptance = (self.accepted.sum((1, 2)) + TYPICAL_ACCEPTANCE) / (self.steps + 1)
        tokens = jnp.cumsum(acceptance[:, None] ** jnp.arange(max(widths) + 1)[None], -1)[:, k]
        seconds = chain_seconds(self.costs, rows.lengths)[:, k]
        best = jnp.argmax(tokens.sum(0, where=running) / seconds.sum(0, where=running))
        return k[jnp.where(self.is_opening(rows), 0, best)]

    def update(self, rows: Rows, drafts: DraftSummary, outcome: Outcome) -> Self:
        """Every slot takes its time, so one that lookup could not fill counts as a rejection."""
        steps = jnp.full_like(drafts.steps, drafts.forced.shape[1])
        return super().update(rows, drafts._replace(steps=steps), outcome)
