"""A batch on the device, and the compiled programs that move it."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jaxtyping import PyTree

from specjax import ops
from specjax.constraints import Constraint
from specjax.decode import State
from specjax.decode.loop import advance, refill, share_prefix
from specjax.draft import Drafter
from specjax.draft.lookup import with_memory
from specjax.generation.bundles import bundle, unbundle
from specjax.generation.policies import JobPolicy
from specjax.generation.request import Request
from specjax.generation.sizing import Sizes
from specjax.models import Pretrained, Target
from specjax.placement import Resident, fetch
from specjax.policies.learning import LearningPolicy
from specjax.programs import Executable, Program
from specjax.sampling import Options
from specjax.verify import Verifier
from specjax.waiting import waiting_for

_LEFT_ON_THE_DEVICE = "keys", "top_tokens", "top_logprobs", "cache", "draft", "pace", "grammar"
_READ = "tokens", "lengths", "cache", "draft"
"""The fields of a state that hold what the models have read."""


def _for_the_host(state: State) -> State:
    left: dict[str, PyTree] = dict.fromkeys(_LEFT_ON_THE_DEVICE)
    return state._replace(**left)


@functools.wraps(advance)
def _advance_and_bundle(*arguments: PyTree) -> tuple[State, jax.Array]:
    state = advance(*arguments)
    return state, bundle(_for_the_host(state))


jitted_refill = Program(refill, donate=["state"])
jitted_advance = Program(_advance_and_bundle, donate=["state"])
_share_prefix = Program(share_prefix, donate=["state"])
_row_of = Program(lambda arrays, row: [array[row] for array in arrays])


class DeviceBatch:
    """A fixed number of rows. Only making one and `get_ready` compile, so no timing includes it.

    Under `auto` the first round is plain. Until the costs are measured and the whole round is
    compiled, a small program runs it, and the rest of that work waits until its token is out.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        verifier: Verifier,
        options: Options,
        capacity: int,
        make_policy: Callable[[], JobPolicy] = JobPolicy,
        largest: Constraint | None = None,
        earlier: State | None = None,
        *,
        is_running: bool = False,
        shares: bool = True,
    ) -> None:
        """Checks that the batch fits in memory, and compiles for its first round.

        `options` has a value for each row, and gives the shapes of those to come, as the `largest`
        constraint does. `make_policy` may take long, so it is called once the caches are known to
        fit. `earlier` is a state of the same models, whose caches are taken over. If it
        `is_running`, so is all the rest, and its rows go on where they were.
        """
        start, placement = time.perf_counter(), target.placement
        drafter, self._verifier = placement.put((drafter, verifier))
        self._target, self._drafter, self._resident = target, drafter, Resident(placement)
        self._options, self._how = options, placement.compiler_options(target, drafter)
        rows, top = len(options.temperature), options.top_logprobs
        sizes = Sizes(target, drafter, rows, capacity, top, largest, shares)
        held = 0 if earlier is None else earlier.tokens.shape[1]
        earlier = earlier if capacity <= held or can_grow(target) else None
        self._sizes = replace(sizes, capacity=held if capacity <= held else sizes.roomy_capacity())
        # Measuring takes caches of its own, so it goes first unless there is room for both.
        room_for_both = self._sizes.require_room(taken_over=capacity <= held)
        self._follow(make_policy() if room_for_both else make_policy().settled())
        state = self._sizes.empty(self._blank)
        self._advance: Compiled | None = None
        self._opening: Compiled | None = None
        with waiting_for("Compiling"):
            self._compile_first(state)
        if earlier is not None:
            state = _carry(earlier, state, State._fields if is_running else _READ)
        self.state = jax.block_until_ready(state)
        self.compile_seconds = time.perf_counter() - start

    @property
    def capacity(self) -> int:
        return self._sizes.capacity

    def get_ready(self) -> None:
        """Does the measuring and compiling that the first token did not wait for, if it is out."""
        if self._opening or self._advance:
            return
        start, placement = time.perf_counter(), self._target.placement
        self._follow(self._chosen.settled())
        policy, batch = cast(LearningPolicy, self._chosen.policy), len(self.state.lengths)
        rows = jax.tree.map(lambda x: np.stack([x] * batch), policy.after_opening())
        rows = jax.tree.map(jnp.asarray, placement.put(rows, placement.row_specs(rows)))
        self.state = self.state._replace(pace=rows)
        with waiting_for("Compiling the rounds that draft"):
            whole = self._arguments(self._options, self.state, 0)
            self._advance = self._fitting(jitted_advance.compile_aside(whole, self._how))
        self.compile_seconds += time.perf_counter() - start

    def earliest(self) -> np.ndarray:
        """The shortest length, other than 0, that each row's caches can go back to."""
        limits = ops.earliest((self.state.cache, self.state.draft))
        return np.zeros(self._sizes.batch, int) if limits is None else np.asarray(fetch(limits))

    def share_prefix(self, source: int, row: int, length: int) -> None:
        """Copies the first tokens of one row's caches to another's."""
        numbers = self._target.placement.put(tuple(map(np.int32, (source, row, length))))
        self.state = _share_prefix(self._target, self.state, *numbers)

    def recall(self, memory: np.ndarray) -> None:
        """Gives lookup other texts to copy from."""
        self._drafter = self._target.placement.put(with_memory(self._drafter, memory))

    def fill(self, row: int, request: Request, cached: int = 0, end: int | None = None) -> None:
        """Reads a prompt into a row, from the `cached` tokens that its caches hold.

        If it is to `end` before the prompt does, the row waits for another call.
        """
        length, own = min(len(request.tokens), end or self.capacity), request.constraint
        new = self._blank._replace(
            row=np.int32(row),
            key=request.key,
            tokens=np.pad(request.tokens[:length], (0, self.capacity - length)),
            length=np.int32(length),
            cached=np.int32(cached) if self._sizes.shares else None,
            whole=np.bool_(length == len(request.tokens)),
            drafts=np.bool_(request.options.max_new_tokens >= self._least_to_draft),
        )
        if own is not None and (largest := self._sizes.largest) is not None:
            new = new._replace(constraint=own.padded_like(largest), constrained=np.True_)
        arguments = self._target, self._drafter, self.state, self._target.placement.put(new)
        self.state = jax.block_until_ready(self._refill(*arguments))

    def advance(self, options: Options, rounds: int) -> State:
        """Decodes until a row ends or the rounds are up. Returns the small arrays, on the host."""
        if self._opening:
            self.state, words = self._opening(*self._opening_arguments(options, self.state))
            self._opening = None
        else:
            assert self._advance, "get_ready comes first"
            options, count = self._resident.of((self._as_compiled(options), np.int32(rounds)))
            models = self._target, self._drafter, self._verifier
            self.state, words = self._advance(*models, options, self.state, count)
        return unbundle(fetch(words), _for_the_host(self.state))

    def top_logprobs(self, row: int) -> list[np.ndarray]:
        """A row's likeliest tokens and their logprobs, which are too many to fetch each time."""
        tops = self.state.top_tokens, self.state.top_logprobs
        if not (wanted := self._sizes.top_logprobs):
            return [np.zeros(0)] * 2
        return [array[:, :wanted] for array in fetch(_row_of(tops, np.int32(row)))]

    def _follow(self, chosen: JobPolicy) -> None:
        self._chosen, policy = chosen, chosen.policy
        self._num_draft = self._options.num_draft if policy is None else policy.max_drafts
        self._blank = self._target.placement.put(self._sizes.blank_row(policy))
        # A round that drafts needs room for a draft and the target's token, after any opening.
        least = 2 if chosen.measure is None else 3
        self._least_to_draft = least if self._num_draft and chosen.may_draft() else math.inf

    def _compile_first(self, state: State) -> None:
        """Compiles the reading of a prompt, and whichever program runs the first round."""
        whole, chosen = self._arguments(self._options, state, 0), self._chosen
        hosts = self._target.placement.hosts
        opens = chosen.measure is not None and not (
            chosen.measured and hosts.first(jitted_advance.is_held, *whole)
        )
        first = self._opening_arguments(self._options, state) if opens else whole
        compiling = jitted_advance.compile_aside(first, self._how)
        reading = self._target, self._drafter, state, self._blank
        self._refill = self._fitting(jitted_refill.compile_aside(reading, self._how))
        rounds = self._fitting(compiling)
        self._opening, self._advance = (rounds, None) if opens else (None, rounds)

    def _fitting(self, compiling: Future[Executable]) -> Compiled:
        """Waits for a program, and checks that there is room for its temporaries."""
        compiled, size = compiling.result()
        self._sizes.require_room_beside(size)
        return compiled

    def _as_compiled(self, options: Options, num_draft: int | None = None) -> Options:
        num_draft = self._num_draft if num_draft is None else num_draft
        tree = options.tree if num_draft and self._drafter is not None else 0
        return replace(options, num_draft=num_draft, tree=tree, top_logprobs=self._sizes.top_width)

    def _arguments(
        self, options: Options, state: State, rounds: int, num_draft: int | None = None
    ) -> tuple[PyTree, ...]:
        given = self._as_compiled(options, num_draft), np.int32(rounds)
        options, count = self._target.placement.put(given)
        return self._target, self._drafter, self._verifier, options, state, count

    def _opening_arguments(self, options: Options, state: State) -> tuple[PyTree, ...]:
        return self._arguments(options, state._replace(pace=None), 1, num_draft=0)


def can_grow(target: Target) -> bool:
    """A user's cache might not hold a position at the same index once it is larger."""
    return isinstance(target, Pretrained)


def _carry(earlier: State, empty: State, names: Sequence[str]) -> State:
    """An empty state with these fields of an earlier one, which is no larger."""
    if empty.grammar and earlier.grammar is None:  # no row has a constraint yet
        unused = replace(empty.grammar, active=empty.grammar.active & False)
        empty = empty._replace(grammar=unused)
    held = dict(jax.tree.leaves_with_path({name: getattr(earlier, name) for name in names}))

    def grown(path: jax.tree_util.KeyPath, new: jax.Array) -> jax.Array:
        old = held.get(path, new)  # a GPU's plain cache grows by new arrays
        if old.shape == new.shape or not old.size:
            return old if old.shape == new.shape else new
        whole = new.at[tuple(map(slice, old.shape))].set(old)
        return jax.device_put(whole, new.sharding) if new.committed else whole

    return empty._replace(**jax.tree.map_with_path(grown, {n: getattr(empty, n) for n in names}))
