"""What both forms of `auto` learn of each row: how its drafts fare, and what a token costs."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax.draft.protocol import TYPICAL_ACCEPTANCE
from specjax.policies.costs import Costs, costs_at, steps_for
from specjax.policies.protocol import DraftPolicy, DraftSummary, Outcome, Rows, TreeShape
from specjax.policies.trees import TreeRecord

_LEVELS = 5
"""Confidence is calibrated in this many equal bins, few enough for one completion to fill."""
_DECAY = 0.99
"""Evidence fades by this much each round, so a drafter that was dropped is tried again."""
_PRIOR_TOKENS, _PRIOR_SPEED_UP = 6, 1.5
"""A row starts as if it had written 6 tokens at this modest speed-up, or at that of a typical draft
model with these costs if it is less. Too high a speed makes the first drafts seem worthless."""
_BORROWED_STEPS = 16
"""The other rows' evidence counts for at most this many of a row's own draft steps. Without it one
unlucky draft stops a row from drafting, and the batch then waits for that row."""
_OVERALL_PRIOR = 2
"""Confidence is taken at its word until about this many drafts have been judged."""
_LEVEL_PRIOR = 3
"""A bin follows all the bins together until about this many of its own drafts have been judged."""


@dataclass(frozen=True, kw_only=True)
class LearningPolicy(DraftPolicy):
    """Measured costs, and sums over a row's past rounds that fade.

    A forced token says nothing of the drafter, so it is left out of the first three sums.
    """

    costs: Costs
    expected: Float[Array, "batch 2 levels"]
    """The judged drafts' confidence, by whether they cost nothing and by its level."""
    accepted: Float[Array, "batch 2 levels"]
    """The same drafts' chances of being accepted."""
    steps: Float[Array, " batch"]
    """The draft steps whose prefix was committed."""
    seconds: Float[Array, " batch"]
    tokens: Float[Array, " batch"]
    opened: Bool[Array, " batch"]
    """False until a row has had the plain round that it is to open with."""
    trees: TreeRecord | None = None

    @staticmethod
    def widths(max_drafts: int) -> tuple[int, ...]:
        """The numbers of drafts that the target's pass is compiled for. 0 is plain decoding."""
        raise NotImplementedError

    @staticmethod
    def trees_for(size: int, max_drafts: int) -> tuple[TreeShape, ...]:
        """The shapes that a round is compiled for, if trees of up to this size are allowed."""
        raise NotImplementedError

    @classmethod
    def start(cls, costs: Costs) -> Self:
        """The policy of a row that has no past."""
        table, verify = jnp.zeros((2, _LEVELS), jnp.float32), np.asarray(costs.verify)
        speed_up = min(_PRIOR_SPEED_UP, _typical_speed_ups(costs)[0])
        return cls(
            draft_widths=(len(verify) - 1,),
            unroll=False,
            costs=costs,
            expected=table,
            accepted=table,
            steps=jnp.float32(0),
            seconds=jnp.float32(_PRIOR_TOKENS * verify[0, 0] / speed_up),
            tokens=jnp.float32(_PRIOR_TOKENS),
            opened=jnp.bool_(True),
        )

    def with_trees(self, shapes: tuple[TreeShape, ...], seconds: np.ndarray) -> Self:
        """The same policy, which may also choose trees whose rounds take so long."""
        costs = self.costs._replace(trees=seconds)
        return replace(self, tree_shapes=shapes, costs=costs, trees=TreeRecord.empty())

    def choose_tree(self, rows: Rows) -> Int[Array, ""]:
        assert self.trees is not None
        chosen = self.trees.choose(self.costs, self.tree_shapes, rows)
        return jnp.where(self.is_opening(rows), 0, chosen)

    def after_tree(self, rows: Rows, shape: TreeShape, outcome: Outcome) -> Self:
        assert self.trees is not None
        trees = self.trees.after_tree(shape, outcome)
        return replace(self, trees=trees, opened=self.opened | rows.running)

    def is_opening(self, rows: Rows) -> Bool[Array, ""]:
        """Whether every running row is yet to open. Such a round drafts and teaches nothing.

        The first token then does not depend on the costs, so it need not wait for them.
        """
        return ~(self.opened & rows.running).any()

    def before_opening(self) -> Self:
        """The same policy, for a row that opens with a plain round."""
        return replace(self, opened=jnp.zeros_like(self.opened))

    def after_opening(self) -> Self:
        """What `update` makes of a row's first round."""
        return replace(self, opened=jnp.ones_like(self.opened))

    def may_draft(self) -> bool:
        """For one row's policy, on the host: whether a typical draft model could pay its way."""
        return bool((_typical_speed_ups(self.costs) > 1).any())

    def pooled(self, rows: Rows) -> Self:
        """Each row's evidence about its drafts, with some of the other running rows' added."""

        def of_others(x: Array) -> Array:
            running = jnp.where(rows.running.reshape(-1, *[1] * (x.ndim - 1)), x, 0)
            return running.sum(0, keepdims=True) - running

        share = _BORROWED_STEPS / jnp.maximum(of_others(self.steps), _BORROWED_STEPS)
        return replace(
            self,
            expected=self.expected + share[:, None, None] * of_others(self.expected),
            accepted=self.accepted + share[:, None, None] * of_others(self.accepted),
            steps=self.steps + share * of_others(self.steps),
        )

    def update(self, rows: Rows, drafts: DraftSummary, outcome: Outcome) -> Self:
        """A draft counts by its sum(min(p, q)), which varies less than whether it was kept."""
        slots = jnp.arange(drafts.forced.shape[1])[None]
        committed = jnp.where(self.is_opening(rows), 0, outcome.committed)
        reached = (slots < committed[:, None]) & ~drafts.forced
        judged = reached & (slots < outcome.verified[:, None])
        kinds = drafts.costs_nothing.astype(jnp.int32)[:, None]
        bins = jnp.arange(len(kinds))[:, None], kinds, _level(drafts.confidence)
        draft, verify = costs_at(self.costs, rows.lengths)
        verifying = jnp.take_along_axis(verify, outcome.verified[:, None], 1)[:, 0]
        spent = steps_for(self.costs.later, drafts.steps) * draft + verifying
        return replace(
            self,
            expected=(_DECAY * self.expected).at[bins].add(jnp.where(judged, drafts.confidence, 0)),
            accepted=(_DECAY * self.accepted).at[bins].add(jnp.where(judged, outcome.overlaps, 0)),
            steps=_DECAY * self.steps + (reached & (slots < drafts.steps[:, None])).sum(-1),
            seconds=jnp.where(committed > 0, _DECAY * self.seconds + spent, self.seconds),
            tokens=jnp.where(committed > 0, _DECAY * self.tokens + committed, self.tokens),
            opened=self.opened | rows.running,
            trees=self.trees and self.trees.after_chain(outcome),
        )

    def calibrated(
        self, confidence: Float[Array, "batch k"], costs_nothing: Bool[Array, " batch"]
    ) -> Float[Array, "batch k"]:
        """Each draft's chance: its confidence, corrected by how drafts like it have fared."""
        expected, accepted = (
            jnp.where(costs_nothing[:, None], table[:, 1], table[:, 0])
            for table in (self.expected, self.accepted)
        )
        overall = (accepted.sum(-1) + _OVERALL_PRIOR) / (expected.sum(-1) + _OVERALL_PRIOR)
        ratios = (accepted + _LEVEL_PRIOR * overall[:, None]) / (expected + _LEVEL_PRIOR)
        return jnp.minimum(confidence * jnp.take_along_axis(ratios, _level(confidence), 1), 1)


def _typical_speed_ups(costs: Costs) -> Float[np.ndarray, " 2"]:
    """At each of the timed contexts, with the best number of drafts, which may be none."""
    draft, verify = np.asarray(costs.draft), np.asarray(costs.verify)
    counts = np.arange(len(verify))[:, None]
    tokens = np.cumsum(TYPICAL_ACCEPTANCE**counts, 0)
    return (tokens * verify[0] / (verify + steps_for(costs.later, counts) * draft)).max(0)


def _level(confidence: Float[Array, "batch k"]) -> Int[Array, "batch k"]:
    return jnp.clip(confidence * _LEVELS, 0, _LEVELS - 1).astype(jnp.int32)
