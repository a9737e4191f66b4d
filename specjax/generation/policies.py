"""Draft policies by name, and the one that measures this machine."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode.inputs import check_tree
from specjax.draft import Drafter, drafter
from specjax.draft.choice import Choice
from specjax.errors import OptionError
from specjax.generation.calibration import (
    calibration,
    most_drafts,
    stored_costs,
    stored_tree_costs,
    tree_calibration,
)
from specjax.generation.timing import policy_class
from specjax.machine import allocating
from specjax.models import Model, Target, as_target
from specjax.policies import DraftPolicy
from specjax.policies.costs import Costs
from specjax.policies.learning import LearningPolicy
from specjax.policies.protocol import TreeShape
from specjax.pytrees import check_pytrees
from specjax.sampling.options import tree_size
from specjax.sampling.values import check_whole

AUTO = "auto"
_LARGEST_BATCH = 2**16
"""Far more rows than any device decodes at once. Timing them would take hours."""


def auto(target: Model, draft: Choice, batch_size: int = 1, tree: int | None = None) -> DraftPolicy:
    """Makes the draft policy of `num_draft="auto"`, which drafts as many tokens as pay.

    A draft is worth its chance of being committed times the time that a token has lately taken. It
    is made and verified only if that exceeds the time that it adds to the round. The chances are
    learnt in each row as it goes. On a GPU the choice is made for a whole round before it begins.
    The output has the target's distribution either way. The first round drafts nothing, so that
    the first token comes as soon as it can.

    The first call for a machine, a batch size and a shape of the models times the drafter and the
    target, which can take a minute, and stores the result. So call it outside `jax.jit`, and pass
    the policy in as an argument. The same seed gives the same text while those timings are kept.

    Args:
        target: A model from `load`, or any `Model`.
        draft: Any value of `generate`'s `draft`.
        batch_size: The number of rows that will be decoded together.
        tree: Also allow trees of up to this many drafts, where they pay. Give `Options` the same.

    Returns:
        A pytree for `init`'s `policy`. It drafts no more than `options.num_draft`, so set that to
        its `max_drafts` to get what `generate` does.

    Raises:
        OptionError: If an argument is of the wrong kind, or the call is under `jax.jit`.
        ModelError: If the draft does not suit the target.

    Examples:
        >>> import jax, specjax
        >>> target, draft = specjax.testing.toy_model(0), specjax.testing.toy_model(1)
        >>> policy = specjax.auto(target, draft, batch_size=1)
        >>> options = specjax.Options(num_draft=policy.max_drafts, max_new_tokens=8)
        >>> key = jax.random.key(0)
        >>> state = specjax.init(key, target, draft, [[1, 2]], [2], options, policy=policy)
        >>> state.policy.max_drafts == options.num_draft
        True
    """
    check_whole("batch_size", batch_size, least=1)
    if batch_size > _LARGEST_BATCH:
        raise OptionError(f"batch_size must be at most {_LARGEST_BATCH}, not {batch_size!r:.80}.")
    size = tree_size(tree)
    if isinstance(jnp.zeros(()), jax.core.Tracer):
        raise OptionError("specjax.auto times the models, so call it outside jax.jit.")
    model, chosen = as_target(target), drafter(draft, target)
    check_pytrees(target=model, draft=chosen)
    if size:
        check_tree(model)
    if chosen is None:
        return DraftPolicy()
    with allocating(f"timing a batch of {batch_size}", "Lower batch_size."):
        given = model, model.placement.put(chosen), int(batch_size)
        costs, shapes = calibration(*given), _tree_shapes(*given, size)
        return _policy(model, costs, shapes, tree_calibration(*given, shapes) if shapes else None)


def _tree_shapes(target: Target, drafter: Drafter, batch: int, size: int) -> tuple[TreeShape, ...]:
    k = most_drafts(batch, target.placement.platform, drafter)
    return policy_class(target).trees_for(size, k) if size else ()


def _policy(
    target: Target, costs: Costs, shapes: tuple[TreeShape, ...], seconds: np.ndarray | None
) -> LearningPolicy:
    policy = policy_class(target).start(costs).before_opening()
    return policy if seconds is None else policy.with_trees(shapes, seconds)


class JobPolicy(NamedTuple):
    """A job's draft policy, and whether it lets the first token be written by a plain round."""

    policy: DraftPolicy | None = None
    measure: Callable[[], LearningPolicy] | None = None
    """For `auto`, which opens with a plain round: gives the policy, by stored or new costs."""
    measured: bool = True
    """False while `policy` has only the right shapes, since nothing has been measured yet."""

    def settled(self) -> "JobPolicy":
        return (
            self
            if self.measure is None or self.measured
            else JobPolicy(self.measure(), self.measure)
        )

    def may_draft(self) -> bool:
        """Whether a draft model is likely to be asked for drafts."""
        if self.measured and isinstance(self.policy, LearningPolicy):
            return self.policy.may_draft()
        return True


def job_policy(
    choice: str | DraftPolicy | None, model: Model, drafter: Drafter, batch: int, tree: int = 0
) -> JobPolicy:
    """Resolves a value of `num_draft`, and leaves `auto`'s measuring for later."""
    if isinstance(choice, str) and POLICIES[choice] is auto:
        target = as_target(model)
        given = target, target.placement.put(drafter), batch
        costs, shapes = stored_costs(*given), _tree_shapes(*given, tree)
        trees = stored_tree_costs(*given, shapes) if shapes else None
        measured = costs is not None and (trees is not None or not shapes)
        if shapes and trees is None:
            trees = np.ones((len(shapes), 2), np.float32)
        k = most_drafts(batch, target.placement.platform, drafter)
        ones = Costs(*(np.ones(shape, np.float32) for shape in (2, 2, (k + 1, 2))))
        measure = cast(Callable[[], LearningPolicy], lambda: auto(model, drafter, batch, tree))
        return JobPolicy(_policy(target, costs or ones, shapes, trees), measure, measured)
    policy = POLICIES[choice](model, drafter, batch) if isinstance(choice, str) else choice
    check_pytrees(policy=policy)
    return JobPolicy(policy)


POLICIES: dict[str, Callable[[Model, Drafter, int], DraftPolicy]] = {
    AUTO: auto,
}
"""The names that `num_draft` takes. Each makes a policy for a target, drafter and batch size."""
