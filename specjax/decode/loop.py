"""Many rounds, and the refill of a row, without a return to Python."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Key

from specjax import ops
from specjax.decode import pace
from specjax.decode.paced import paced_step
from specjax.decode.planned import Carry, planned_rounds
from specjax.decode.prefill import empty_state, read_prompts
from specjax.decode.round import step
from specjax.decode.state import State
from specjax.draft import Drafter
from specjax.draft.choice import is_built_in
from specjax.mesh import by_rows, mesh_of
from specjax.models import Model, Pretrained
from specjax.placement import platform_of
from specjax.sampling import Grammar, Options
from specjax.verify import Verifier


def advance(
    target: Model,
    drafter: Drafter | None,
    verifier: Verifier,
    options: Options,
    state: State,
    rounds: Int[Array, ""],
) -> State:
    """Runs up to `rounds` rounds, but stops when a row finishes and frees its slot."""
    finished = state.done.sum()

    def unfinished(carry: Carry) -> Array:
        return (carry[0] < rounds) & (carry[1].done.sum() == finished)

    def one_round(carry: Carry) -> Carry:
        count, state = carry
        if state.pace is None:
            return count + 1, step(*parts, state)[0]
        return count + 1, paced_step(*parts, state)

    parts, start = (target, drafter, verifier, options), (jnp.int32(0), state)
    if state.pace is not None and platform_of(target) == "gpu":
        return by_rows(mesh_of(target), planned_rounds(*parts, unfinished, start))
    return by_rows(mesh_of(target), lax.while_loop(unfinished, one_round, start)[1])


def refill(
    target: Model,
    drafter: Drafter | None,
    state: State,
    slot: Int[Array, ""],
    key: Key[Array, ""],
    tokens: Int[Array, " capacity"],
    length: Int[Array, ""],
    known: Int[Array, ""],
    grammar: Grammar | None = None,
) -> State:
    """Starts a prompt in one slot of a batch.

    A batch of one keeps its caches if they hold the prompt's first `known` tokens. Otherwise
    nothing of the slot's last row can be seen.
    """
    row = empty_state(key[None], target, drafter, len(tokens), state.top_tokens.shape[-1])
    row = row._replace(grammar=jax.tree.map(lambda x: x[None], grammar))
    if state.pace is not None:
        row = row._replace(pace=pace.start(jax.tree.map(lambda x: x[:1], state.pace.costs)))
    if alone := len(state.lengths) == 1:
        cache, draft = jax.tree.map(
            lambda old, new: jnp.where(known > 0, old, new),
            (state.cache, state.draft),
            (row.cache, row.draft),
        )
        row = row._replace(cache=cache, draft=draft)
    elif isinstance(target, Pretrained) and target.mesh is None and is_built_in(drafter):
        # Users' own parts are promised a state in which each array leads with their batch.
        row = ops.lend_row(state, row, slot)
    row = read_prompts(target, drafter, row, tokens[None], length[None], known)
    return by_rows(mesh_of(target), row if alone else ops.return_row(state, row, slot))
