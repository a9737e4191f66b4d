"""Runs a stage of the round at one of the widths that the draft policy has it compiled for."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.decode.drafting import Drafts
from specjax.decode.inputs import RoundInputs
from specjax.decode.state import Counts, Info, State, rows_of

Result = tuple[State, Info]


def capped(widths: Sequence[int], num_draft: int) -> list[int]:
    """A policy's widths within `num_draft`, in rising order. With none, it is the only width."""
    return sorted({min(width, num_draft) for width in widths or [num_draft]})


def at_chosen_width(
    one_round: Callable[[RoundInputs, State], Result], inputs: RoundInputs, state: State
) -> Result:
    """Runs a round with the number of slots that the policy chooses."""

    def run(width: int, _: Array | int, state: State) -> Result:
        return one_round(inputs.with_num_draft(width), state)

    widths = capped(state.policy.draft_widths, inputs.options.num_draft)
    chosen = state.policy.choose_width(rows_of(state), widths) if widths[1:] else 0
    return _run_one(run, widths, chosen, state, inputs.options.num_draft)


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
    return _run_one(run, capped([*state.policy.verify_widths, k], k), drafts.counts.max(), state, k)


def _run_one(
    run: Callable[[int, Array | int, State], Result],
    widths: Sequence[int],
    needed: Int[Array, ""] | int,
    state: State,
    num_draft: int,
) -> Result:
    """Calls `run(width, 0, state)` with the first width that is at least `needed`.

    Each width has a loop of one turn or none, since `lax.switch` would copy the caches.
    """

    def body(width: int, index: Array | int, result: Result) -> Result:
        state, info = run(width, index, result[0])
        return state, info._replace(tokens=jnp.pad(info.tokens, ((0, 0), (0, num_draft - width))))

    batch = len(state.lengths)
    tokens, committed = jnp.zeros((batch, num_draft + 1), jnp.int32), jnp.zeros(batch, jnp.int32)
    result = state, Info(tokens, committed, Counts.zeros(batch))
    if len(widths) == 1:
        return body(widths[0], 0, result)
    needed = jnp.clip(needed, 0, widths[-1])
    for narrower, width in itertools.pairwise([-1, *widths]):
        turns = ((narrower < needed) & (needed <= width)).astype(jnp.int32)
        result = lax.fori_loop(jnp.int32(0), turns, functools.partial(body, width), result)
    return result
