"""`num_draft="auto"` on a GPU: the width of a round is chosen before it begins.

A choice inside the round would need a loop, whose test the host waits for, or a conditional, which
XLA may copy the caches through. So a round is one of a few fixed widths, and the rounds of each
width run in a loop of their own until another would be faster. Nothing that a round draws bears on
its width, so the output stays exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.decode import pace
from specjax.decode.paced import widths
from specjax.decode.round import propose, settle
from specjax.decode.state import State
from specjax.draft import Drafter
from specjax.draft.protocol import TYPICAL
from specjax.models import Model
from specjax.sampling import Options
from specjax.verify import Verifier

Carry = tuple[Array, State]
"""The rounds so far, and the state after them."""


def planned_rounds(
    target: Model,
    drafter: Drafter | None,
    verifier: Verifier,
    options: Options,
    unfinished: Callable[[Carry], Array],
    start: Carry,
) -> State:
    """Rounds of up to `options.num_draft` drafts, for as long as `unfinished` holds."""
    choices = widths(options.num_draft, "gpu")

    # The choice is carried. Were each loop to compute it, rounding could leave a round to none.
    def suits(width: int, loop: tuple[Carry, Array]) -> Array:
        return unfinished(loop[0]) & (loop[1] == width)

    def one_round(width: int, loop: tuple[Carry, Array]) -> tuple[Carry, Array]:
        (count, state), _ = loop
        state = _step(target, drafter, verifier, replace(options, num_draft=width), state)
        return (count + 1, state), best_width(state, choices)

    def each_width(loop: tuple[Carry, Array]) -> tuple[Carry, Array]:
        for width in choices:
            loop = lax.while_loop(partial(suits, width), partial(one_round, width), loop)
        return loop

    first = start, best_width(start[1], choices)
    (_, state), _ = lax.while_loop(lambda loop: unfinished(loop[0]), each_width, first)
    return state


def best_width(state: State, choices: Sequence[int]) -> Int[Array, ""]:
    """The width that gives the running rows the most tokens a second.

    With acceptance a, a round of k drafts gives 1 + a + ... + a^k tokens (Leviathan et al., 2023).
    Each row's a starts at a typical value, and returns to it as the evidence fades.
    """
    assert state.pace is not None
    learnt, running, k = state.pace, ~state.done[:, None], jnp.array(choices)
    acceptance = (learnt.kept.sum((1, 2)) + TYPICAL) / (learnt.steps + 1)
    tokens = jnp.cumsum(acceptance[:, None] ** jnp.arange(max(choices) + 1)[None], -1)[:, k]
    draft, verify = pace.costs_at(learnt.costs, state.lengths)
    seconds = verify[:, k] + k[None] * draft[:, None]
    return k[jnp.argmax(tokens.sum(0, where=running) / seconds.sum(0, where=running))]


def _step(
    target: Model, drafter: Drafter | None, verifier: Verifier, options: Options, state: State
) -> State:
    """A round of one width. A draft that lookup could not offer counts as a rejected one."""
    learnt, lengths = state.pace, state.lengths
    assert learnt is not None
    parts = target, drafter, verifier, options.for_rows(len(lengths))
    made, state = propose(*parts, state)
    state, info, evidence = settle(*parts, made, state)
    charged = made._replace(counts=jnp.full_like(made.counts, options.num_draft), free=None)
    return state._replace(pace=pace.learn(learnt, lengths, charged, evidence, info.committed))
