"""`auto` with trees allowed: a round checks a tree only if that should give more tokens a second.

A level of a chain fails with some chance m. A level of a tree fails less often, since it has more
candidates. That chance is predicted from m, and corrected by how the row's trees have fared.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.draft.protocol import TYPICAL_ACCEPTANCE
from specjax.policies.costs import Costs, at_length, chain_seconds
from specjax.policies.protocol import Outcome, Rows, TreeShape

_DEEPEST = 7
"""As deep as a CPU's longest chain. A GPU pays for every level in every round, used or not."""

_BREADTH_POWER = 0.3
"""A level of w nodes fails with the chance m^(w^0.3). At m = 0.3, that gives a tree of 15 and depth
7 a quarter more tokens than a chain of 7, which is about what SmolLM2's pair gets."""
_MARGIN = 1.05
"""A tree must promise this much more, since a chain also gains by stopping when it is unsure."""
_CHAIN_PRIOR, _TREE_PRIOR = 4, 2
"""What is assumed counts for so many judged levels of chains, and so many failures of trees."""
_DECAY = 0.98
"""Evidence fades by this much in a round, so trees that were dropped are tried again."""
_MOST_IN_A_ROW = 12
"""After so many trees comes a chain, or nothing would show that chains had become better."""


class TreeRecord(NamedTuple):
    """How a row's chains and trees have fared."""

    judged: Float[Array, "*batch"]
    """The levels of chains."""
    failed: Float[Array, "*batch"]
    tree_failed: Float[Array, "*batch"]
    tree_predicted: Float[Array, "*batch"]
    """The failures that were predicted for the same levels of trees."""
    in_a_row: Int[Array, "*batch"]

    @classmethod
    def empty(cls) -> Self:
        zero = jnp.float32(0)
        return cls(zero, zero, zero, zero, jnp.int32(0))

    def choose(self, costs: Costs, shapes: Sequence[TreeShape], rows: Rows) -> Int[Array, ""]:
        """0 for a chain, or the number of the shape that beats the best chain by most."""

        def speed(tokens: Array, seconds: Array) -> Array:
            running = rows.running[:, None]
            return tokens.sum(0, where=running) / seconds.sum(0, where=running)

        chains = chain_seconds(costs, rows.lengths)
        chain = speed(_tokens(self._failure, chains.shape[1] - 1), chains).max()
        luck = (self.tree_failed + _TREE_PRIOR) / (self.tree_predicted + _TREE_PRIOR)
        tokens = [_tokens(luck * self._in_a_tree(shape), shape[1])[:, -1] for shape in shapes]
        assert costs.trees is not None
        trees = speed(jnp.stack(tokens, 1), at_length(costs.contexts, costs.trees, rows.lengths))
        is_due = (rows.running & (self.in_a_row >= _MOST_IN_A_ROW)).any()
        return jnp.where(~is_due & (trees.max() > _MARGIN * chain), trees.argmax() + 1, 0)

    def after_chain(self, outcome: Outcome) -> Self:
        judged, failed = _levels(outcome)
        judged, failed = _DECAY * self.judged + judged, _DECAY * self.failed + failed
        trees = _DECAY * self.tree_failed, _DECAY * self.tree_predicted
        return type(self)(judged, failed, *trees, jnp.zeros_like(self.in_a_row))

    def after_tree(self, shape: TreeShape, outcome: Outcome) -> Self:
        """An empty tree took a round's time too, so its first level counts as failed."""
        judged, failed = _levels(outcome._replace(verified=outcome.verified.clip(1)))
        return self._replace(
            tree_failed=_DECAY * self.tree_failed + failed,
            tree_predicted=_DECAY * self.tree_predicted + judged * self._in_a_tree(shape),
            in_a_row=self.in_a_row + 1,
        )

    @property
    def _failure(self) -> Float[Array, " batch"]:
        prior = _CHAIN_PRIOR * (1 - TYPICAL_ACCEPTANCE)
        return (self.failed + prior) / (self.judged + _CHAIN_PRIOR)

    def _in_a_tree(self, shape: TreeShape) -> Float[Array, " batch"]:
        size, depth = shape
        return self._failure ** ((size / depth) ** _BREADTH_POWER)


def full_and_half(size: int, max_drafts: int) -> tuple[TreeShape, TreeShape]:
    """The largest shape that is allowed, and one of half its size and depth."""
    depth = min(_DEEPEST, max_drafts, size)
    return (size, depth), (max(1, size // 2), max(1, depth // 2))


def _tokens(failure: Float[Array, " batch"], depth: int) -> Float[Array, "batch depth+1"]:
    """The tokens that a round is expected to give, with each number of levels."""
    return jnp.cumsum((1 - failure).clip(0)[:, None] ** jnp.arange(depth + 1)[None], -1)


def _levels(outcome: Outcome) -> tuple[Array, Array]:
    """The levels that a round judged, and how many of them failed."""
    judged = jnp.minimum(outcome.verified, outcome.committed).astype(jnp.float32)
    return judged, judged - outcome.accepted.astype(jnp.float32)
