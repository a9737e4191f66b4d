"""The round under `num_draft="auto"`: the same two halves, with the pace's choices between."""

import functools
import itertools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specjax.decode import pace
from specjax.decode.round import propose, settle
from specjax.decode.state import State
from specjax.draft import Drafter, Proposal
from specjax.models import Model
from specjax.placement import platform_of
from specjax.sampling import Options
from specjax.verify import Verifier


def widths(most: int, platform: str) -> list[int]:
    """The numbers of drafts that the target's pass is compiled for. At 0 it is plain decoding's.

    A GPU's round takes as many draft steps as it is wide, so it gets one more to choose from.
    """
    return sorted({0, most // 4 if platform == "gpu" else 0, most // 2, most})


def paced_step(
    target: Model, drafter: Drafter | None, verifier: Verifier, options: Options, state: State
) -> State:
    """A round of up to `options.num_draft` drafts, checked at the narrowest width that fits."""
    learnt, lengths = state.pace, state.lengths
    assert learnt is not None
    parts = target, drafter, verifier, options.for_rows(len(lengths))
    worth = functools.partial(pace.worth_drafting, learnt, lengths, ~state.done)
    made, state = propose(*parts, state, worth)
    counts = pace.worth_checking(learnt, lengths, made)

    def check(width: int, turn: Array, state: State) -> State:
        # The turn is 0. XLA moves whatever does not depend on it out of the loop, to run always.
        tokens, probs = (lax.dynamic_slice_in_dim(x, turn, width, 1) for x in made[:2])
        state, info, evidence = settle(*parts, Proposal(tokens, probs, counts + turn), state)
        return state._replace(pace=pace.learn(learnt, lengths, made, evidence, info.committed))

    # Each is a loop of one turn or none, since `lax.switch` would copy the caches.
    for narrower, width in itertools.pairwise(
        [-1, *widths(options.num_draft, platform_of(target))]
    ):
        turns = ((narrower < counts.max()) & (counts.max() <= width)).astype(jnp.int32)
        state = lax.fori_loop(jnp.int32(0), turns, functools.partial(check, width), state)
    return state
