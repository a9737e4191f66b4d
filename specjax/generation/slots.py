"""A batch on the device, and the compiled programs that move it."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode import State, pace
from specjax.decode.loop import advance, refill
from specjax.decode.prefill import empty_state
from specjax.draft import Drafter
from specjax.generation.calibration import calibration
from specjax.generation.request import Request
from specjax.hosts import Hosts
from specjax.machine import require_memory
from specjax.mesh import by_rows, bytes_each, fetch, mesh_of, put, ways
from specjax.models import Model, Pretrained
from specjax.placement import compiler_options, default_device
from specjax.sampling import Grammar, Options
from specjax.verify import Verifier

_LEFT_ON_THE_DEVICE = "keys", "top_tokens", "top_logprobs", "cache", "draft", "pace", "grammar"


def _key(data: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


@jax.jit(static_argnums=(4, 5, 6))
def _empty(
    target: Model, drafter: Any, costs: Any, grammar: Any, batch: int, capacity: int, top: int
) -> State:
    state = empty_state(_key(np.zeros((batch, 2), np.uint32)), target, drafter, capacity, top)
    costs, grammar = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (batch, *x.shape)), (costs, grammar)
    )
    return by_rows(
        mesh_of(target), state._replace(pace=costs and pace.start(costs), grammar=grammar)
    )


@jax.jit(donate_argnums=2, keep_unused=True)
def _refill(target: Model, drafter: Any, state: State, slot: Any, key: Any, *prompt: Any) -> State:
    return refill(target, drafter, state, slot, _key(key), *prompt)


@jax.jit
def _row_of(arrays: Any, slot: Any) -> Any:
    return [array[slot] for array in arrays]


_advance = jax.jit(advance, donate_argnames="state")


class Slots:
    """A fixed number of rows. It compiles and calibrates, so that no later timing includes that."""

    def __init__(
        self,
        target: Model,
        drafter: Drafter | None,
        verifier: Verifier,
        options: Options,
        capacity: int,
        table_size: int,
        earlier: State | None,
        automatic: bool,
    ) -> None:
        """`options` has a row for each slot, and gives the shapes of those to come. `earlier` is
        a state of the same models, whose caches are taken over."""
        start, batch = time.perf_counter(), len(options.temperature)
        if earlier is not None:
            # Another model's cache might not hold a position at the same index once it is larger.
            fits = isinstance(target, Pretrained) or capacity <= earlier.tokens.shape[1]
            capacity, earlier = max(capacity, earlier.tokens.shape[1]), earlier if fits else None
        self._mesh, self._capacity, self._table_size = mesh_of(target), capacity, table_size
        drafter, self._verifier = put(self._mesh, (drafter, verifier))
        self._models, sizes = (target, drafter), (batch, capacity, options.top_logprobs)
        blank = self._row(0, np.zeros(2, np.uint32), np.zeros(0, np.int32), 0, None)
        shapes = _empty.eval_shape(*self._models, None, blank[-1], *sizes)
        hosts = Hosts.of(self._mesh)
        hosts.each(_require_room, self._mesh, shapes, batch, capacity)
        costs = calibration(target, drafter, batch) if automatic and drafter is not None else None
        state = _empty(*self._models, put(self._mesh, costs), blank[-1], *sizes)
        rounds = _advance.lower(*self._arguments(options, state, 0))
        how = compiler_options(target, drafter)
        with ThreadPoolExecutor(1) as aside:  # XLA compiles mostly on one core
            advance = aside.submit(rounds.compile, how)
            self._refill = _refill.lower(target, drafter, state, *blank).compile(how)
            self._advance = advance.result()
        hosts.each(_require_scratch, self._mesh, (self._refill, self._advance), batch, capacity)
        self.state = jax.block_until_ready(state if earlier is None else _carry(earlier, state))
        self.compile_seconds = time.perf_counter() - start

    def fill(self, slot: int, request: Request, known: int) -> None:
        """Reads a prompt into a slot, all but the `known` tokens that its caches hold."""
        row = self._row(slot, request.key, request.tokens, known, request.automaton)
        self.state = jax.block_until_ready(self._refill(*self._models, self.state, *row))

    def advance(self, options: Options, rounds: int) -> State:
        """Decodes until a row finishes or the rounds are up. Returns the rows, on the host."""
        self.state = self._advance(*self._arguments(options, self.state, rounds))
        left: Any = dict.fromkeys(_LEFT_ON_THE_DEVICE)
        return fetch(self.state._replace(**left))  # a view would keep it from being donated

    def tops(self, slot: int) -> Any:
        """A row's likeliest tokens and their logprobs, which are too many to fetch each time."""
        tops = self.state.top_tokens, self.state.top_logprobs
        return fetch(_row_of(tops, np.int32(slot))) if tops[0].size else [np.zeros(0)] * 2

    def _arguments(self, options: Options, state: State, rounds: int) -> tuple[Any, ...]:
        options, count = put(self._mesh, (options, np.int32(rounds)))
        return *self._models, self._verifier, options, state, count

    def _row(
        self, slot: int, key: np.ndarray, tokens: np.ndarray, known: int, automaton: Any
    ) -> Any:
        padded = np.pad(tokens, (0, self._capacity - len(tokens)))
        sizes = self._table_size, self._models[0].vocab_size
        prompt = padded, np.int32(len(tokens)), np.int32(known)
        grammar = Grammar.of(automaton, *sizes) if self._table_size else None
        return put(self._mesh, (np.int32(slot), key, *prompt, grammar))


def _carry(earlier: State, empty: State) -> State:
    """An empty state with the tokens and caches of an earlier one, which is no larger."""

    names = "tokens", "lengths", "cache", "draft"
    held = dict(jax.tree.leaves_with_path({name: getattr(earlier, name) for name in names}))

    def grown(path: Any, new: jax.Array) -> jax.Array:
        old = held.get(path, new)  # a GPU's plain cache grows by new arrays
        if old.shape == new.shape:
            return old
        whole = new.at[tuple(map(slice, old.shape))].set(old)
        return jax.device_put(whole, new.sharding) if new.committed else whole

    return empty._replace(**jax.tree.map_with_path(grown, {n: getattr(empty, n) for n in names}))


def _require_room(mesh: Any, state: State, batch: int, capacity: int) -> None:
    size, rows = bytes_each(mesh, state), math.ceil(batch / ways(mesh, "batch"))
    require_memory(
        size + size // rows,  # a prompt is read into a row of its own
        f"caches of {batch} x {capacity} tokens",
        "Lower max_new_tokens or batch_size.",
        default_device(mesh),
    )


def _require_scratch(mesh: Any, programs: Sequence[Any], batch: int, capacity: int) -> None:
    """Only the compiler knows a program's temporaries, such as attention's scores."""
    analyses = [program.memory_analysis() for program in programs]
    require_memory(
        max((found.temp_size_in_bytes for found in analyses if found), default=0),
        f"reading prompts and decoding, beside caches of {batch} x {capacity} tokens",
        "Lower max_new_tokens, num_draft or batch_size.",
        default_device(mesh),
    )
