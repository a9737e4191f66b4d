"""What all the rows of a batch share: the models, the way of verifying, and the shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from specjax import draft, verify
from specjax.constraints import Constraint
from specjax.constraints.batch import largest
from specjax.constraints.grammar import Grammar
from specjax.constraints.reasoning import AfterReasoning
from specjax.decode.inputs import check_tree, has_emitted
from specjax.generation.capacity import bucket, longest, top_bucket
from specjax.generation.policies import JobPolicy, job_policy
from specjax.generation.request import Request
from specjax.generation.settings import chosen_policy
from specjax.models import Model, Target, as_target
from specjax.policies import DraftPolicy
from specjax.pytrees import check_pytrees
from specjax.sampling import Options
from specjax.sampling.options import stack, tree_size


class Decoding(NamedTuple):
    """The target with the options `draft`, `num_draft`, `tree` and `verifier`, checked."""

    model: Model
    """As the user gave it."""
    target: Target
    drafter: draft.Drafter | None
    verifier: verify.Verifier
    policy: DraftPolicy | str | None
    tree: int

    @classmethod
    def of(cls, model: Model, settings: Mapping[str, Any]) -> Self:
        target, drafter = as_target(model), draft.drafter(settings.get("draft"), model)
        policy, verifier = (
            chosen_policy(settings),
            verify.verifier(settings.get("verifier", "block")),
        )
        check_pytrees(target=target, draft=drafter, verifier=verifier)
        if tree := tree_size(settings.get("tree")):
            check_tree(target, verifier, None if drafter is None else policy)
        return cls(model, target, drafter, verifier, policy, tree)

    def rows(self, wanted: int) -> int:
        """A batch of more than one row is rounded up, so that a mesh can divide it."""
        return wanted + -wanted % self.target.placement.ways("batch") if wanted > 1 else wanted

    def outline(self) -> tuple[object, ...]:
        """What must be the same on every host, for all to compile the same round."""
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves((self.drafter, self.policy))]
        rule = getattr(getattr(self.verifier, "judge", None), "__name__", None)
        kinds = [type(each).__name__ for each in (self.drafter, self.verifier, self.policy)]
        return shapes, kinds, rule, self.tree

    def is_like(self, other: Self) -> bool:
        """Whether the models differ only in their weights."""
        return _layout((self.target, self.drafter)) == _layout((other.target, other.drafter))

    def make_policy(self, rows: int) -> JobPolicy:
        if self.drafter is None:
            return JobPolicy()
        return job_policy(self.policy, self.model, self.drafter, rows, self.tree)

    def known_stats(self) -> dict[str, object]:
        """Those that decoding does not count."""
        lossy = self.drafter is not None and not self.verifier.exact
        unknown = {"distance": None} if lossy and not has_emitted(self.verifier) else {}
        return {"lossy": lossy, **unknown}


class Shapes(NamedTuple):
    """What a batch is compiled for. Each part is as large as any request so far has needed."""

    capacity: int
    options: Options
    """One row's, with the longest lists and the most `top_logprobs`."""
    largest: Constraint | None

    @classmethod
    def of(cls, requests: Sequence[Request], target: Target) -> Self:
        options = _widest([request.options for request in requests], target)
        constraint = largest(request.constraint for request in requests)
        return cls(bucket(longest(requests), target), options, constraint)

    def grown_for(self, request: Request, target: Target) -> Self | None:
        """Shapes that also hold a request: these very ones, if they do.

        None if its constraint cannot share a batch with those of the running rows.
        """
        options = _widest([self.options, request.options], target)
        constraint = self.largest
        if (own := request.constraint) is not None and own is not constraint:
            constraint = own if constraint is None else _larger(constraint, own)
            if constraint is None:
                return None
        capacity = max(self.capacity, bucket(longest([request]), target))
        same = capacity == self.capacity and _sizes(options) == _sizes(self.options)
        grown = type(self)(capacity, options, constraint)
        return self if same and constraint is self.largest else grown

    def table(self, rows: Sequence[Options | None]) -> Options:
        """The options of a batch. A row with None gets no budget, which ends it if it runs."""
        idle = replace(self.options, max_new_tokens=np.zeros((), np.int32))
        top = self.options.top_logprobs
        own = [idle if row is None else replace(row, top_logprobs=top) for row in rows]
        return jax.tree.map(lambda column: column[1:], stack([idle, *own]))


def _layout(tree: object) -> tuple[object, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _sizes(options: Options) -> tuple[object, ...]:
    return options.top_logprobs, *map(np.shape, jax.tree.leaves(options))


def _larger(held: Constraint, new: Constraint) -> Constraint | None:
    """`held` if the new one fits in its padding. Unlike `largest`, this traces nothing."""

    def padded(constraint: Constraint, like: Constraint) -> list[tuple[int, ...]]:
        return _layout(constraint.padded_like(like))[1]

    if _layout(held)[0] != _layout(new)[0] or type(held) is not type(new):
        return None
    most = max(held, new, key=lambda each: sum(map(np.size, jax.tree.leaves(each))))
    if (shapes := padded(held, most)) != padded(new, most):
        return None
    if most is held or padded(held, held) == shapes:
        return held
    # Running rows would get the new one's entries as their padding, which only a grammar ignores.
    answer = new.answer if isinstance(new, AfterReasoning) else new
    return new if isinstance(answer, Grammar) else None


def _widest(rows: Sequence[Options], target: Target) -> Options:
    distinct = {id(row): row for row in rows}.values()  # prompts often share theirs
    top = top_bucket(max(row.top_logprobs for row in distinct), target)
    table = stack([replace(row, top_logprobs=top) for row in distinct])
    return jax.tree.map(lambda column: column[0], table)
