"""A batch on the device, and the compiled programs that move it."""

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
from specjax.machine import require_memory
from specjax.models import Model, Pretrained
from specjax.sampling import Options
from specjax.verify import Verifier

MIN_CAPACITY = 512


def _key(data: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


@jax.jit(static_argnums=(2, 3, 4))
def _empty(target: Model, drafter: Drafter | None, batch: int, capacity: int, top: int) -> State:
    return empty_state(_key(np.zeros((batch, 2), np.uint32)), target, drafter, capacity, top)


@jax.jit(static_argnums=1)
def _pace(costs: pace.Costs, batch: int) -> pace.Pace:
    return pace.start(jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape)), costs))


@jax.jit(donate_argnums=2, keep_unused=True)
def _refill(target: Model, drafter: Any, state: State, slot: Any, key: Any, *prompt: Any) -> State:
    return refill(target, drafter, state, slot, _key(key), *prompt)


_advance = jax.jit(advance, donate_argnames="state")


def capacity_for(target: Model, requests: Sequence[Request]) -> int:
    """Room for the longest row."""
    return bucket(max(len(r.tokens) + int(r.options.max_new_tokens) for r in requests), target)


def bucket(tokens: int, target: Model) -> int:
    """Rounded up to a power of two, so that few shapes are compiled."""
    return min(max(MIN_CAPACITY, 1 << (tokens - 1).bit_length()), target.context_length)


class Slots:
    """A fixed number of rows. It compiles and calibrates, so that no later timing includes that."""

    def __init__(
        self,
        target: Model,
        drafter: Drafter | None,
        verifier: Verifier,
        options: Options,
        capacity: int,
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
        self._models, self._verifier, self._capacity = (target, drafter), verifier, capacity
        sizes = batch, capacity, options.top_logprobs
        shapes = _empty.eval_shape(target, drafter, *sizes)
        _require_room(shapes, batch, capacity)
        if automatic and drafter is not None:
            shapes = shapes._replace(pace=_pace(calibration(target, drafter, batch), batch))
        blank = self._row(0, np.zeros(2, np.uint32), np.zeros(0, np.int32), 0)
        rounds = _advance.lower(target, drafter, verifier, options, shapes, np.int32(0))
        with ThreadPoolExecutor(1) as aside:  # XLA compiles mostly on one core
            advance = aside.submit(rounds.compile)
            self._refill = _refill.lower(target, drafter, shapes, *blank).compile()
            state = _empty(target, drafter, *sizes)._replace(pace=shapes.pace)
            self._advance = advance.result()
        self.state = jax.block_until_ready(state if earlier is None else _carry(earlier, state))
        self.compile_seconds = time.perf_counter() - start

    def fill(self, slot: int, request: Request, known: int) -> None:
        """Reads a prompt into a slot, all but the `known` tokens that its caches hold."""
        row = self._row(slot, request.key, request.tokens, known)
        self.state = jax.block_until_ready(self._refill(*self._models, self.state, *row))

    def advance(self, options: Options, rounds: int) -> State:
        """Decodes until a row finishes or the rounds are up. Returns the rows, on the host."""
        arguments = *self._models, self._verifier, options, self.state, np.int32(rounds)
        self.state = self._advance(*arguments)
        rows = self.state._replace(keys=None, cache=None, draft=None, pace=None)
        return jax.tree.map(np.array, rows)  # a view would keep the state from being donated

    def _row(self, slot: int, key: np.ndarray, tokens: np.ndarray, known: int) -> tuple[Any, ...]:
        padded = np.pad(tokens, (0, self._capacity - len(tokens)))
        return np.int32(slot), key, padded, np.int32(len(tokens)), np.int32(known)


def _carry(earlier: State, empty: State) -> State:
    """An empty state with the tokens and caches of an earlier one, which is no larger."""

    def grown(old: jax.Array, new: jax.Array) -> jax.Array:
        return old if old.shape == new.shape else new.at[tuple(map(slice, old.shape))].set(old)

    names = "tokens", "lengths", "cache", "draft"
    return empty._replace(
        **{n: jax.tree.map(grown, getattr(earlier, n), getattr(empty, n)) for n in names}
    )


def _require_room(state: State, batch: int, capacity: int) -> None:
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    require_memory(
        size + size // batch,  # a prompt is read into a row of its own
        f"caches of {batch} x {capacity} tokens",
        "Lower max_new_tokens or batch_size.",
    )
