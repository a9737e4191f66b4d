"""Many rounds, and a new prompt in one row, without a return to Python."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, UInt32

from specjax import ops
from specjax.constraints import Constraint
from specjax.decode.inputs import RoundInputs
from specjax.decode.prefill import empty_state, read_prompts
from specjax.decode.round import one_round
from specjax.decode.state import State, Status
from specjax.decode.widths import choose_form, forms_of
from specjax.draft import Drafter
from specjax.draft.protocol import accepts_row_views
from specjax.models import Target
from specjax.policies import DraftPolicy
from specjax.sampling import Options
from specjax.verify import Verifier


class _Loop(NamedTuple):
    rounds: Int[Array, ""]
    state: State
    form: Int[Array, ""]
    """The index of the next round's. Were each loop to compute it, rounding could skip a round."""


def advance(
    target: Target,
    drafter: Drafter | None,
    verifier: Verifier,
    options: Options,
    state: State,
    rounds: Int[Array, ""],
) -> State:
    """Runs `step` up to `rounds` times, but stops when a row ends, so that it can be refilled.

    Where the policy chooses among forms, the rounds of each run in a loop of their own until it
    chooses another. A GPU's host then waits once a round, where `step` would test every form.
    """
    inputs = RoundInputs.checked(target, drafter, verifier, options, state)
    ended, forms = state.done.sum(), forms_of(inputs, state)

    def unfinished(loop: _Loop) -> Bool[Array, ""]:
        return (loop.rounds < rounds) & (loop.state.done.sum() == ended)

    def run(index: int, loop: _Loop) -> _Loop:
        state, _ = one_round(inputs.with_num_draft(*forms[index]), loop.state)
        return _Loop(loop.rounds + 1, state, choose_form(forms, state))

    def suits(index: int, loop: _Loop) -> Bool[Array, ""]:
        return unfinished(loop) & (loop.form == index)

    def each_form(loop: _Loop) -> _Loop:
        for index in range(len(forms)):
            loop = lax.while_loop(partial(suits, index), partial(run, index), loop)
        return loop

    loop = _Loop(jnp.int32(0), state, choose_form(forms, state))
    loop = lax.while_loop(unfinished, each_form, loop) if forms[1:] else each_form(loop)
    return target.placement.by_rows(loop.state)


class NewRow(NamedTuple):
    """A prompt and the row that it goes into."""

    row: Int[ArrayLike, ""]
    key: UInt32[ArrayLike, " 2"]
    tokens: Int[ArrayLike, " capacity"]
    length: Int[ArrayLike, ""]
    cached: Int[ArrayLike, ""] | None
    """How many of its first tokens the row's caches hold already. None compiles a program that
    always starts afresh, and so moves no row between the devices of a mesh."""
    policy: DraftPolicy | None = None
    constraint: Constraint | None = None
    constrained: Bool[ArrayLike, ""] = True
    """False if `constraint` only fills the shape, for the sake of other rows."""
    drafts: Bool[ArrayLike, ""] = True
    """False if no round is expected to draft, so that a draft model need not read the prompt."""
    whole: Bool[ArrayLike, ""] = True
    """False for a part of a prompt. The row then sits out the rounds until the rest has come."""


def refill(target: Target, drafter: Drafter | None, state: State, new: NewRow) -> State:
    """Starts a prompt in one row of a batch. Of its old text, only `cached` tokens are seen."""
    new = jax.tree.map(jnp.asarray, new)
    keys = jax.random.wrap_key_data(jnp.array([new.key]), impl="threefry2x32")
    sizes = state.tokens.shape[1], state.top_tokens.shape[-1]
    row = empty_state(keys, target, drafter, *sizes, new.policy, [new.constraint])
    if row.grammar is not None:
        row = row._replace(grammar=replace(row.grammar, active=jnp.array([new.constrained])))
    if new.cached is not None:
        old, empty = ops.take_row((state.cache, state.draft), new.row), (row.cache, row.draft)
        cache, draft = jax.tree.map(partial(jnp.where, new.cached != 0), old, empty)
        row = row._replace(cache=cache, draft=draft)
    if target.accepts_row_views and accepts_row_views(drafter):
        cache, draft = ops.lend_row((state.cache, state.draft), (row.cache, row.draft), new.row)
        row = row._replace(cache=cache, draft=draft)
    prompt = jnp.array([new.tokens]), jnp.array([new.length])
    cached = 0 if new.cached is None else new.cached
    row = read_prompts(target, drafter, row, *prompt, cached, new.drafts)
    row = row._replace(status=jnp.where(new.whole, row.status, int(Status.LENGTH)))
    alone = len(state.lengths) == 1
    return target.placement.by_rows(row if alone else ops.return_row(state, row, new.row))


def share_prefix(target: Target, state: State, source: Array, row: Array, length: Array) -> State:
    """Gives a row what the target and the drafter have read of another row's first tokens."""
    cache, draft = ops.copy_row((state.cache, state.draft), source, row, length)
    return target.placement.by_rows(state._replace(cache=cache, draft=draft))
