"""The constraints of a batch, applied to the drafts and the logits of a round."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from specjax.constraints.protocol import Constraint
from specjax.draft import Proposal
from specjax.errors import OptionError
from specjax.loops import short_scan
from specjax.pytrees import check_pytrees, check_same_shapes, pytree

T = TypeVar("T")
Tokens = Int[Array, "batch slots"]
Logits = Float[Array, "batch slots vocab"]


class Unconstrained:
    """What the round does for a batch with no constraint. `Constrained` overrides each method."""

    def mask_draft(self, logits: Array, drafts: Tokens, slot: Array) -> Float[Array, "batch vocab"]:
        """A drafter's logits for one slot, which follows the drafts before it."""
        return logits

    def edit(self, proposal: Proposal, limits: Array) -> tuple[Proposal, Bool[Array, "batch k"]]:
        """The proposal with forced tokens put in and forbidden ones cut, and which are forced."""
        return proposal, jnp.zeros(proposal.tokens.shape, bool)

    def allows(self, drafts: Tokens) -> Bool[Array, "batch slots"]:
        """Whether each draft may follow those before it."""
        return jnp.ones(drafts.shape, bool)

    def mask_target(self, logits: Logits, drafts: Tokens) -> Logits:
        """The target's logits for all k + 1 slots."""
        return logits

    def mask_nodes(
        self, logits: Logits, paths: Int[Array, "batch slots k"], depths: Array
    ) -> Logits:
        """The target's logits at the nodes of a tree, each of which follows its own path."""
        return logits

    def is_end(self, tokens: Tokens) -> Bool[Array, "batch slots"]:
        return jnp.zeros(tokens.shape, bool)

    def advance(self, tokens: Tokens, committed: Int[Array, " batch"]) -> "Constrained | None":
        """What the state holds once some of the tokens are committed."""
        return None


@pytree
class Constrained(Unconstrained):
    """Each row's constraint and its state."""

    constraints: Constraint
    """Stacked along a first axis, which has size 1 if all rows share one."""
    states: PyTree
    active: Bool[Array, " batch"]
    """False for a row with no constraint, whose place another row's fills."""

    @classmethod
    def start(cls, given: Sequence[Constraint | None], batch: int) -> Self | None:
        """From one constraint for each row, or from one for all. None if no row has any."""
        if (filler := largest(given)) is None:
            return None
        rows = [(constraint or filler).padded_like(filler) for constraint in given]
        active = jnp.broadcast_to(np.array([c is not None for c in given]), (batch,))
        stacked = cls(jax.tree.map(lambda *x: jnp.stack(x), *rows), None, active)
        return replace(stacked, states=stacked._each_row(lambda c, *_: c.start()))

    def mask_draft(self, logits: Array, drafts: Tokens, slot: Array) -> Array:
        """A forced token may be one that the drafter cannot write, so its own logit is ignored."""

        def row(c: Constraint, state: PyTree, active: Array, logits: Array, drafts: Array) -> Array:
            state = _after(c, state, drafts, slot)
            masked = jnp.where(c.mask(state), jnp.where(c.forced(state) >= 0, 0, logits), -jnp.inf)
            return jnp.where(active, masked, logits)

        return self._each_row(row, logits, drafts)

    def edit(self, proposal: Proposal, limits: Array) -> tuple[Proposal, Array]:
        """Each choice depends on the slots before it alone, which keeps the output exact.

        So a forbidden draft is cut only if it was certain, as lookup's are. One that was drawn by
        chance stays as its row's last, for the verifier to reject: the residual depends on its q.
        """
        picked = jnp.take_along_axis(proposal.probs, proposal.tokens[..., None], -1, mode="clip")
        slots = jnp.arange(proposal.tokens.shape[1])[None]
        columns = proposal.tokens, slots < proposal.counts[:, None], slots < limits[:, None]
        tokens, forced, live = self._each_row(_edit_row, (*columns, picked[..., 0] == 1))
        probs = jax.nn.one_hot(tokens, proposal.probs.shape[-1])
        probs = jnp.where(forced[..., None], probs, proposal.probs)
        counts = live.sum(-1, dtype=jnp.int32)
        return proposal._replace(tokens=tokens, probs=probs, counts=counts), forced

    def allows(self, drafts: Tokens) -> Array:
        def row(c: Constraint, state: PyTree, active: Array, drafts: Array) -> Array:
            states = jax.tree.map(lambda x: x[:-1], _path(c, state, drafts))
            return jax.vmap(c.allows)(states, drafts) | ~active

        return self._each_row(row, drafts)

    def mask_target(self, logits: Logits, drafts: Tokens) -> Logits:
        def row(c: Constraint, state: PyTree, active: Array, drafts: Array) -> Array:
            return jax.vmap(c.mask, axis_size=len(drafts) + 1)(_path(c, state, drafts)) | ~active

        return jnp.where(self._each_row(row, drafts), logits, -jnp.inf)

    def mask_nodes(self, logits: Logits, paths: Array, depths: Array) -> Logits:
        def row(c: Constraint, state: PyTree, active: Array, paths: Array, depths: Array) -> Array:
            return jax.vmap(lambda *node: c.mask(_after(c, state, *node)))(paths, depths) | ~active

        return jnp.where(self._each_row(row, paths, depths), logits, -jnp.inf)

    def is_end(self, tokens: Tokens) -> Array:
        return self._each_row(lambda c, _, active, row: jax.vmap(c.is_end)(row) & active, tokens)

    def advance(self, tokens: Tokens, committed: Array) -> Self:
        def row(c: Constraint, state: PyTree, _: Array, tokens: Array, count: Array) -> PyTree:
            return _after(c, state, tokens, count)

        return replace(self, states=self._each_row(row, tokens, committed))

    def _each_row(self, function: Callable[..., T], *arguments: PyTree) -> T:
        """Maps `function(constraint, state, active, *arguments)` over the rows."""
        rows = self.states, self.active, *arguments
        if any(len(x) > 1 for x in jax.tree.leaves(self.constraints)):
            return jax.vmap(function)(self.constraints, *rows)
        shared = jax.tree.map(lambda x: x[0], self.constraints)
        return jax.vmap(lambda *row: function(shared, *row))(*rows)


def check_constraint(given: object, vocab_size: int) -> Constraint | None:
    """Refuses what is no constraint, or is one for another vocabulary."""
    if given is None:
        return None
    if not isinstance(given, Constraint):
        raise OptionError(f"A constraint comes from specjax.constraint, and is not {given!r:.80}.")
    check_pytrees(constraint=given)
    state = jax.eval_shape(given.start)
    mask, after = jax.eval_shape(lambda s: (given.mask(s), given.advance(s, jnp.int32(0))), state)
    if (mask.shape, mask.dtype) != ((vocab_size,), bool):
        raise OptionError(
            f"The constraint's mask is {mask.dtype}{list(mask.shape)}, but it needs a bool for "
            f"each of the target's {vocab_size} tokens."
        )
    check_same_shapes(state, after, "The constraint's advance")
    return given


def largest(constraints: Iterable[Constraint | None]) -> Constraint | None:
    """The one with the most entries, whose shapes all are padded to. None if there is none."""
    given = {id(c): c for c in constraints if c is not None}.values()  # prompts often share one
    most = max(given, key=lambda c: sum(map(np.size, jax.tree.leaves(c))), default=None)
    if len(given) < 2:  # JAX keeps some of each trace, and each grammar is of another size
        return most
    if len(set(map(type, given))) > 1 or len({_padded_shapes(c, most) for c in given}) > 1:
        raise OptionError("The constraints of a batch must be of one class, with the same shapes.")
    return most


def _padded_shapes(constraint: Constraint, largest: Constraint | None) -> str:
    return str(jax.eval_shape(type(constraint).padded_like, constraint, largest))


def _path(constraint: Constraint, state: PyTree, tokens: Int[Array, " n"]) -> PyTree:
    """The states after 0 to n of the tokens, along a new first axis."""
    last, earlier = short_scan(lambda s, token: (constraint.advance(s, token), s), state, tokens)
    return jax.tree.map(lambda xs, x: jnp.concatenate([xs, x[None]]), earlier, last)


def _after(constraint: Constraint, state: PyTree, tokens: Int[Array, " n"], count: Array) -> PyTree:
    """The state after so many of the tokens."""
    return jax.tree.map(lambda x: x[count], _path(constraint, state, tokens))


def _edit_row(c: Constraint, state: PyTree, active: Array, slots: tuple[Array, ...]) -> PyTree:
    """For each slot: its token, whether that is forced, and whether the draft reaches it."""

    def visit(carry: PyTree, slot: tuple[Array, ...]) -> PyTree:
        (state, going, following), (draft, drafted, has_room, certain) = carry, slot
        forced = active & (c.forced(state) >= 0)
        token = jnp.where(forced, c.forced(state), draft).astype(jnp.int32)
        allowed = c.allows(state, token) | ~active
        going &= has_room & (forced | (following & drafted & (allowed | ~certain)))
        # The drafter's later tokens followed its own, so they are of no use after another.
        following &= drafted & (token == draft)
        carry = c.advance(state, token), going & allowed & ~(active & c.is_end(token)), following
        return carry, (token, forced, going)

    return short_scan(visit, (state, jnp.bool_(True), jnp.bool_(True)), slots)[1]
