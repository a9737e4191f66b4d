"""Runs a round, or a stage of it, in one of the forms that the draft policy has it compiled for."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.decode.drafting import Drafts
from specjax.decode.inputs import RoundInputs
from specjax.decode.state import Counts, Info, State, rows_of

Result = tuple[State, Info]
Run = Callable[[Array | int, State], Result]
"""Its first argument is always 0."""


class Form(NamedTuple):
    """A round as it is compiled: a chain of so many drafts, or a tree that is no deeper."""

    num_draft: int
    tree: int = 0


def forms_of(inputs: RoundInputs, state: State) -> list[Form]:
    """The policy's chains in rising order and then its trees, all within the options."""
    k, tree, policy = inputs.options.num_draft, inputs.options.tree, state.policy
    chains = [Form(width) for width in _capped(policy.draft_widths, k)]
    if not (tree and k):
        return chains
    if not policy.tree_shapes:
        return [Form(min(k, tree), tree)]
    return chains + [Form(min(depth, k, tree), min(n, tree)) for n, depth in policy.tree_shapes]


def choose_form(forms: Sequence[Form], state: State) -> Int[Array, ""]:
    """The index of the form that the policy chooses for the next round."""
    widths, rows = [form.num_draft for form in forms if not form.tree], rows_of(state)
    index = _first_at_least(widths, state.policy.choose_width(rows, widths) if widths[1:] else 0)
    if not 0 < len(widths) < len(forms):
        return index
    tree = jnp.clip(state.policy.choose_tree(rows), 0, len(forms) - len(widths))
    return jnp.where(tree > 0, len(widths) - 1 + tree, index).astype(jnp.int32)


def in_chosen_form(
    one_round: Callable[[RoundInputs, State], Result], inputs: RoundInputs, state: State
) -> Result:
    """Runs a round in the form that the policy chooses."""

    def run(form: Form, _: Array | int, state: State) -> Result:
        return one_round(inputs.with_num_draft(*form), state)

    forms = forms_of(inputs, state)
    runs = [functools.partial(run, form) for form in forms]
    return _run_one(runs, choose_form(forms, state), state, inputs.options.num_draft)


def at_narrowest_width(
    stage: Callable[[RoundInputs, Drafts, State], Result],
    inputs: RoundInputs,
    drafts: Drafts,
    state: State,
) -> Result:
    """Runs a stage on the fewest slots that hold every row's drafts."""

    def run(width: int, zero: Array | int, state: State) -> Result:
        # Depend on the loop index (always 0), or XLA hoists the pass out of the loop and always
        # runs it.
        tokens = lax.dynamic_slice_in_dim(drafts.tokens, zero, width, 1)
        probs = lax.dynamic_slice_in_dim(drafts.probs, zero, width, 1)
        return stage(inputs, Drafts(tokens, probs, drafts.counts + zero, drafts.summary), state)

    k = inputs.options.num_draft
    widths = _capped([*state.policy.verify_widths, k], k)
    runs = [functools.partial(run, width) for width in widths]
    return _run_one(runs, _first_at_least(widths, drafts.counts.max()), state, k)


def _capped(widths: Sequence[int], num_draft: int) -> list[int]:
    """A policy's widths within `num_draft`, in rising order. With none, it is the only width."""
    return sorted({min(width, num_draft) for width in widths or [num_draft]})


def _first_at_least(widths: Sequence[int], needed: Array | int) -> Int[Array, ""]:
    return (jnp.array(widths[:-1], jnp.int32) < needed).sum(dtype=jnp.int32)


def _run_one(runs: Sequence[Run], chosen: Int[Array, ""], state: State, num_draft: int) -> Result:
    """Each has a loop of one turn or none, since `lax.switch` would copy the caches."""

    def body(run: Run, index: Array | int, result: Result) -> Result:
        state, info = run(index, result[0])
        missing = (0, 0), (0, num_draft + 1 - info.tokens.shape[1])
        return state, info._replace(tokens=jnp.pad(info.tokens, missing))

    batch = len(state.lengths)
    tokens, committed = jnp.zeros((batch, num_draft + 1), jnp.int32), jnp.zeros(batch, jnp.int32)
    result = state, Info(tokens, committed, Counts.zeros(batch))
    if len(runs) == 1:
        return body(runs[0], 0, result)
    for index, run in enumerate(runs):
        turns = (chosen == index).astype(jnp.int32)
        result = lax.fori_loop(jnp.int32(0), turns, functools.partial(body, run), result)
    return result
