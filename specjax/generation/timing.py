"""What the two halves of a round cost on this machine."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import verify
from specjax.decode import State, Status
from specjax.decode.pace import Costs
from specjax.decode.paced import widths
from specjax.decode.prefill import empty_state
from specjax.decode.round import propose, settle
from specjax.draft import Drafter, Proposal
from specjax.hosts import Hosts
from specjax.machine import free_memory
from specjax.mesh import by_rows, bytes_each, fetch, mesh_of, put, row_specs
from specjax.models import Model
from specjax.placement import compiler_options, default_device, platform_of
from specjax.sampling import Options

_SHORT, _LONG = 64, 500
"""The contexts that are timed. On a CPU, the draft would take long to read a longer one."""
_ACCELERATOR_TOKENS, _LONGEST = 2**15, 2**13
"""An accelerator's long context is this many tokens over the batch, 5 GB of cache for an 8B pair,
and at most that many in a row."""
_TURNS = 3


def measure(target: Model, drafter: Drafter, batch: int, k: int) -> Costs:
    """For greedy rounds of up to k drafts."""
    platform, long = platform_of(target), _long_context(target, drafter, batch)
    capacity = min(long + k + 1, target.context_length)
    contexts = np.clip((_SHORT, long), 1, max(1, capacity - k - 1))
    draft, check = _halves(tuple(compiler_options(target, drafter).items()))
    mesh, state = mesh_of(target), _start(target, drafter, batch, capacity)

    def timed(context: int, half: Callable[[State], tuple[Any, State]]) -> tuple[float, int]:
        nonlocal state
        rows: Any = [np.full(batch, x, np.int32) for x in (context, Status.RUNNING)]
        rows = put(mesh, rows, mesh and row_specs(mesh, rows))
        start = perf_counter()
        made, state = jax.block_until_ready(half(state._replace(lengths=rows[0], status=rows[1])))
        return perf_counter() - start, 0 if made is None else _steps(made)

    def checking(drafts: int) -> Callable[[State], tuple[None, State]]:
        width = min(width for width in widths(k, platform) if width >= drafts)
        return lambda state: (None, check(target, drafter, width, np.int32(drafts), state))

    # The first turn compiles, and lets a drafter read the context. Widths take turns, so that a
    # slow spell singles none out.
    drafting = functools.partial(draft, target, drafter, k)
    drafts = [min(timed(c, drafting) for _ in range(1 + _TURNS)) for c in contexts]
    turns = [
        [[timed(c, checking(count))[0] for c in contexts] for count in range(k + 1)]
        for _ in range(_TURNS)
    ]
    # A model takes no step past the end of its context, and lookup takes none at all.
    steps = [seconds / taken for seconds, taken in drafts if taken] or [drafts[0][0] / k]
    step = _rising(np.array([steps[0], steps[-1]]))
    arrays: Any = contexts.astype(np.float32), step, _rising(np.min(turns, 0))
    return Costs(*arrays)


def _long_context(target: Model, drafter: Drafter, batch: int) -> int:
    """On an accelerator, as long as half the free memory of every host's device allows."""
    if platform_of(target) == "cpu":
        return _LONG
    mesh, wanted = mesh_of(target), min(_ACCELERATOR_TOKENS // batch, _LONGEST)
    size = bytes_each(mesh, _start.eval_shape(target, drafter, batch, max(wanted, _LONG)))
    free = min(Hosts.of(mesh).each(free_memory, default_device(mesh)))
    return max(_LONG, min(wanted, wanted * free // (2 * size)))


@functools.cache
def _halves(options: tuple[tuple[str, Any], ...]) -> tuple[Callable[..., Any], ...]:
    """Compiled as the round itself will be."""
    how: Any = {"donate_argnames": "state", "compiler_options": dict(options)}
    return jax.jit(_draft, static_argnums=2, **how), jax.jit(_check, static_argnums=2, **how)


def _steps(made: Proposal) -> int:
    free, counts = fetch((False if made.free is None else made.free, made.counts))
    return int(np.where(free, 0, counts).max())


def _rising(seconds: np.ndarray) -> np.ndarray:
    """Noise only adds time, so nothing costs more than a wider pass or a longer context did."""
    for axis in range(seconds.ndim):
        seconds = np.flip(np.minimum.accumulate(np.flip(seconds, axis), axis), axis)
    return seconds.astype(np.float32)


@jax.jit(static_argnums=(2, 3))
def _start(target: Model, drafter: Drafter, batch: int, capacity: int) -> State:
    """With random text, so that a lookup leaves the work to its model."""
    state = empty_state(jax.random.split(jax.random.key(0), batch), target, drafter, capacity, 0)
    text = np.random.default_rng(0).integers(target.vocab_size, size=capacity, dtype=np.int32)
    return by_rows(mesh_of(target), state._replace(tokens=jnp.tile(text, (batch, 1))))


def _options(state: State, k: int) -> Options:
    return Options(num_draft=k, max_new_tokens=state.tokens.shape[1]).for_rows(len(state.lengths))


def _draft(target: Model, drafter: Drafter, k: int, state: State) -> tuple[Proposal, State]:
    made = propose(target, drafter, verify.verifier("block"), _options(state, k), state)
    return by_rows(mesh_of(target), made)


def _check(target: Model, drafter: Drafter, width: int, drafts: Any, state: State) -> State:
    tokens = state.tokens[:, :1] + jnp.zeros((1, width), jnp.int32)
    counts = jnp.full(len(tokens), drafts)
    proposal = Proposal(tokens, jax.nn.one_hot(tokens, target.vocab_size), counts)
    block, options = verify.verifier("block"), _options(state, width)
    return settle(target, drafter, block, options, proposal, state)[0]._replace(tokens=state.tokens)
