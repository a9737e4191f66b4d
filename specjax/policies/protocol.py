"""What the round asks of a draft policy, and what it tells one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.pytrees import register_distinct
from specjax.sampling import Options

TreeShape = tuple[int, int]
"""A tree's number of drafts, and its greatest depth."""


class Rows(NamedTuple):
    """The batch at the start of a round, as a `DraftPolicy` sees it.

    Attributes:
        lengths: The tokens in each row, prompt included.
        running: Whether each row is still being decoded.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> rows = specjax.policies.Rows(jnp.array([12, 40]), jnp.array([True, False]))
        >>> int(rows.lengths.sum(where=rows.running))
        12
    """

    lengths: Int[Array, " batch"]
    running: Bool[Array, " batch"]


class DraftSummary(NamedTuple):
    """A round's drafts, as a `DraftPolicy` sees them. Their tokens are left out on purpose.

    Attributes:
        counts: The number of drafts in each row.
        confidence: The drafter's guess at each draft's chance of being accepted.
        forced: Whether a constraint left only one token for a slot. Such a draft is certain.
        steps: How many of each row's drafts a model made, where lookup's take none. Each is a pass
            of that model, except that a block drafter's all share one.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> looked_up = specjax.policies.DraftSummary(
        ...     counts=jnp.array([2]), confidence=jnp.array([[0.6, 0.7]]),
        ...     forced=jnp.zeros((1, 2), bool), steps=jnp.array([0]),
        ... )
        >>> looked_up.costs_nothing.tolist()
        [True]
    """

    counts: Int[Array, " batch"]
    confidence: Float[Array, "batch k"]
    forced: Bool[Array, "batch k"]
    steps: Int[Array, " batch"]

    @property
    def costs_nothing(self) -> Bool[Array, " batch"]:
        """Whether each row's drafts took no pass of a model."""
        return self.steps == 0


class Outcome(NamedTuple):
    """How a round's drafts fared, for a `DraftPolicy` to learn from.

    Attributes:
        verified: The number of each row's drafts that went to the verifier.
        accepted: The number of those that were kept.
        committed: The tokens that each row gained, the target's own included. 0 if it has ended.
        overlaps: Each verified draft's chance of being accepted, sum(min(p, q)). 0 in other slots.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> outcome = specjax.policies.Outcome(
        ...     verified=jnp.array([2]), accepted=jnp.array([1]), committed=jnp.array([2]),
        ...     overlaps=jnp.array([[0.9, 0.2]]),
        ... )
        >>> (outcome.accepted == outcome.verified).tolist()  # was every draft kept?
        [False]
    """

    verified: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    committed: Int[Array, " batch"]
    overlaps: Float[Array, "batch k"]


@register_distinct
@dataclass(frozen=True, kw_only=True)
class DraftPolicy:
    """Decides how many tokens are drafted and verified. This base class is the fixed k.

    A subclass is a registered dataclass that overrides some of the methods. Make it with the values
    of one fresh row. Each row gets a copy, so within the methods every array has a leading batch
    axis. `options.num_draft` caps all of its choices.

    The output stays exact if the choice to draft or verify a slot depends on nothing that was drawn
    in that slot or a later one. So `num_to_verify` must not decide on a slot by the count or the
    confidence of later slots.

    Attributes:
        draft_widths: The numbers of slots that the whole round is compiled for, of which
            `choose_width` picks one. By default there is only `options.num_draft`.
        verify_widths: Smaller numbers of slots that the target's pass is also compiled for. The
            narrowest that holds every row's drafts is run.
        unroll: Whether a GPU's draft steps are unrolled into one CUDA graph. Without it, a round
            compiles sooner, and a draft model catches up at once after rounds with no drafts.
        tree_shapes: The size and the depth of each tree that a round is also compiled for, if
            `options.tree` allows any. `choose_tree` picks one.

    Examples:
        This policy stops drafting after a draft that the drafter is unsure of.

        >>> import dataclasses, jax, jax.numpy as jnp, specjax
        >>> @jax.tree_util.register_dataclass
        ... @dataclasses.dataclass(frozen=True)
        ... class WhileConfident(specjax.policies.DraftPolicy):
        ...     threshold: float
        ...     def should_draft(self, rows, confidence, slot, able):
        ...         return able & ((slot == 0) | (confidence[:, slot - 1] > self.threshold))
        >>> target, draft = specjax.testing.toy_model(0), specjax.testing.toy_model(1)
        >>> out = specjax.generate(
        ...     target, [0], draft=draft, num_draft=WhileConfident(1.0), max_new_tokens=8
        ... )
        >>> 0 < out.stats.drafted <= out.stats.rounds
        True
    """

    draft_widths: tuple[int, ...] = field(default=(), metadata={"static": True})
    verify_widths: tuple[int, ...] = field(default=(), metadata={"static": True})
    unroll: bool = field(default=True, metadata={"static": True})
    tree_shapes: tuple[TreeShape, ...] = field(default=(), metadata={"static": True})

    @property
    def max_drafts(self) -> int:
        """The `num_draft` that leaves all its choices open. It is 4 if there are no widths."""
        return max(self.draft_widths, default=Options.num_draft)

    def choose_width(self, rows: Rows, widths: Sequence[int]) -> Int[Array, ""]:
        """Chooses the number of slots of the next round, for the whole batch.

        Args:
            rows: The batch.
            widths: Two or more to choose from, in rising order.

        Returns:
            One of the widths.
        """
        return jnp.int32(widths[-1])

    def choose_tree(self, rows: Rows) -> Int[Array, ""]:
        """Chooses whether the next round checks a tree, for the whole batch.

        Args:
            rows: The batch.

        Returns:
            0 for a chain, or the place of one of `tree_shapes`, counted from 1.
        """
        return jnp.int32(len(self.tree_shapes))

    def should_draft(
        self,
        rows: Rows,
        confidence: Float[Array, "batch k"],
        slot: Int[Array, ""],
        able: Bool[Array, " batch"],
    ) -> Bool[Array, " batch"]:
        """Chooses the rows for which a drafter that works step by step fills one more slot.

        Args:
            rows: The batch.
            confidence: That of the drafts before `slot`.
            slot: The slot to be drafted, from 0.
            able: The rows that have drafted every earlier slot, and have room for this one.

        Returns:
            Whether each row should. One that is not `able` never does.
        """
        return able

    def num_to_verify(self, rows: Rows, drafts: DraftSummary) -> Int[Array, " batch"]:
        """Chooses how many of each row's drafts the target reads.

        Args:
            rows: The batch.
            drafts: What was drafted.

        Returns:
            A number for each row. One above its count of drafts means all of them.
        """
        return drafts.counts

    def update(self, rows: Rows, drafts: DraftSummary, outcome: Outcome) -> Self:
        """Learns from a round.

        Args:
            rows: The batch as it was before the round.
            drafts: What was drafted.
            outcome: What became of it.

        Returns:
            The policy for the next round, with arrays of the same shapes and types.
        """
        return self

    def after_tree(self, rows: Rows, shape: TreeShape, outcome: Outcome) -> Self:
        """Learns from a round that checked a tree, in the place of `update`.

        Args:
            rows: The batch as it was before the round.
            shape: The tree's size and depth.
            outcome: What became of the path that the target took. Each level counts as one draft.

        Returns:
            The policy for the next round, with arrays of the same shapes and types.
        """
        return self
