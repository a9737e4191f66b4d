"""Times a draft step, and the rest of a round with each number of drafts."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jaxtyping import Array

from specjax import ops, verify
from specjax.decode import State, Status
from specjax.decode.drafting import Drafts, draft
from specjax.decode.inputs import RoundInputs
from specjax.decode.prefill import empty_state
from specjax.decode.round import verify_and_commit
from specjax.draft import Drafter, Proposal
from specjax.draft.protocol import drafts_at_once
from specjax.machine import free_memory, require_memory
from specjax.models import Target
from specjax.models.respelt import shared_tokens
from specjax.placement import fetch
from specjax.policies import DraftPolicy
from specjax.policies.costs import Costs
from specjax.policies.learning import LearningPolicy
from specjax.policies.per_draft import PerDraftPolicy
from specjax.policies.per_round import PerRoundPolicy
from specjax.programs import own_copy, program
from specjax.sampling import Options

_SHORT, _LONG = 64, 500
"""The contexts that are timed. On a CPU, the draft would take long to read a longer one."""
_ACCELERATOR_TOKENS, _LONGEST = 2**15, 2**13
"""An accelerator's long context is this many tokens over the batch, 5 GB of cache for an 8B pair,
and at most that many in a row."""
REPEATS = 6
"""Noise only adds time, so the fastest timing is kept. A slow spell often outlasts three."""

Stage = Callable[[State], tuple[Drafts | None, State]]


def policy_class(target: Target) -> type[LearningPolicy]:
    """The form that `auto` takes on a target's platform."""
    return PerRoundPolicy if target.placement.platform == "gpu" else PerDraftPolicy


def measure(target: Target, drafter: Drafter, batch: int, k: int) -> Costs:
    """The costs of greedy rounds of up to k drafts."""
    long = _long_context(target, drafter, batch)
    capacity = min(long + k + 1, target.context_length)
    contexts = np.clip((_SHORT, long), 1, max(1, capacity - k - 1))
    state, widths = state_to_time(target, drafter, batch, capacity), policy_class(target).widths(k)
    drafting, verifying = _stages(target, drafter, sorted(set(widths)), state)

    def timed(context: int, stage: Stage) -> tuple[float, int]:
        """The seconds, and the most draft steps that a row took."""
        nonlocal state
        state = running_at(target, state, context)
        start = perf_counter()
        made, state = jax.block_until_ready(stage(state))
        seconds, taken = perf_counter() - start, 0 if made is None else fetch(made.summary.steps)
        return seconds, int(np.max(taken).clip(max=1 if drafts_at_once(drafter) else None))

    def with_drafts(count: int) -> Stage:
        width = min(width for width in widths if width >= count)
        return lambda state: (None, verifying[width](target, drafter, np.int32(count), state))

    # The first call lets a drafter read the context. Widths take turns, so that a
    # slow spell singles none out.
    k_steps = functools.partial(drafting, target, drafter)
    drafts = [min(timed(c, k_steps) for _ in range(1 + REPEATS)) for c in contexts]
    (short, long), ends = contexts, [0, k]
    tried = [*((short, count) for count in range(k + 1)), *((long, count) for count in ends)]
    turns = [[timed(c, with_drafts(count))[0] for c, count in tried] for _ in range(REPEATS)]
    at_short, at_long = np.split(np.min(turns, 0), [k + 1])
    # What a longer context adds is attention, which is linear in the drafts.
    added = np.interp(range(k + 1), ends, at_long - at_short[ends])
    passes = np.stack([at_short, at_short + added], 1)
    # A model takes no step past the end of its context, and lookup takes none at all.
    steps = [seconds / taken for seconds, taken in drafts if taken] or [drafts[0][0] / k]
    step = rising(np.array([steps[0], steps[-1]]))
    return Costs(contexts.astype(np.float32), step, rising(np.maximum(passes, np.min(turns))))


def state_to_time(target: Target, drafter: Drafter, batch: int, capacity: int) -> State:
    size, what = _state_bytes(target, drafter, batch, capacity), f"timing a batch of {batch}"
    placement = target.placement
    placement.hosts.each(require_memory, size, what, "Lower batch_size.", placement.device)
    return _start(target, drafter, batch, capacity)


def running_at(target: Target, state: State, context: int) -> State:
    """A state to time, with every row so long."""
    rows = [np.full(len(state.lengths), x, np.int32) for x in (context, Status.RUNNING)]
    lengths, status = map(jnp.asarray, target.placement.put(rows, target.placement.row_specs(rows)))
    state = state._replace(cache=ops.restarted(state.cache), lengths=lengths, status=status)
    return jax.block_until_ready(state)


def _long_context(target: Target, drafter: Drafter, batch: int) -> int:
    """On an accelerator, as long as half the free memory of every host's device allows."""
    if (placement := target.placement).platform == "cpu":
        return _LONG
    wanted = min(_ACCELERATOR_TOKENS // batch, _LONGEST)
    size = _state_bytes(target, drafter, batch, max(wanted, _LONG))
    free = min(placement.hosts.each(free_memory, placement.device))
    return max(_LONG, min(wanted, wanted * free // (2 * size)))


def _state_bytes(target: Target, drafter: Drafter, batch: int, capacity: int) -> int:
    return target.placement.bytes_per_device(_start.eval_shape(target, drafter, batch, capacity))


def _stages(
    target: Target, drafter: Drafter, widths: list[int], state: State
) -> tuple[Compiled, dict[int, Compiled]]:
    """The drafting, and the rest of a round at each width, compiled as the round itself will be.

    The costs are stored, so these are never needed again, and are freed after the timing.
    """
    options = target.placement.compiler_options(target, drafter)
    with ThreadPoolExecutor(len(widths) + 1) as aside:

        def start(stage: Callable[..., object], *rest: object) -> Future[Compiled]:
            jitted = jax.jit(own_copy(stage), static_argnums=2, donate_argnames="state")
            return aside.submit(jitted.lower(target, drafter, *rest, state).compile, options)

        drafting = start(_draft, widths[-1])
        verifying = {width: start(_verify, width, np.int32(0)) for width in widths}
    return drafting.result(), {width: each.result() for width, each in verifying.items()}


def rising(seconds: np.ndarray) -> np.ndarray:
    """Noise only adds time, so nothing costs more than a wider pass or a longer context did."""
    for axis in range(seconds.ndim):
        seconds = np.flip(np.minimum.accumulate(np.flip(seconds, axis), axis), axis)
    return seconds.astype(np.float32)


@program(static=("batch", "capacity"))
def _start(target: Target, drafter: Drafter, batch: int, capacity: int) -> State:
    """A state with random text, so that lookup leaves the work to the draft model.

    Each row and each draft has another token, so that more of them wake more experts.
    """
    keys = jax.random.split(jax.random.key(0), batch)
    state = empty_state(keys, target, drafter, capacity, policy=DraftPolicy(unroll=False))
    text = np.random.default_rng(0).integers(target.vocab_size, size=capacity, dtype=np.int32)
    texts = (jnp.arange(batch, dtype=jnp.int32)[:, None] + text[None]) % target.vocab_size
    # Rare tokens have long spellings, which would fill the cache of a draft of another tokenizer.
    if (shared := shared_tokens(drafter)) is not None:
        texts = jnp.flatnonzero(shared, size=len(shared))[texts % shared.sum()].astype(jnp.int32)
    return target.placement.by_rows(state._replace(tokens=texts))


def greedy_inputs(target: Target, drafter: Drafter, k: int, state: State) -> RoundInputs:
    batch, capacity = state.tokens.shape
    options = Options(num_draft=k, max_new_tokens=capacity).for_rows(batch)
    return RoundInputs(target, drafter, verify.verifier("block"), options)


def _draft(target: Target, drafter: Drafter, k: int, state: State) -> tuple[Drafts, State]:
    return target.placement.by_rows(draft(greedy_inputs(target, drafter, k, state), state))


def _verify(target: Target, drafter: Drafter, width: int, count: Array, state: State) -> State:
    tokens = state.tokens.take(np.arange(width), axis=1, mode="wrap")
    probs, counts = jax.nn.one_hot(tokens, target.vocab_size), jnp.full(len(tokens), count)
    inputs = greedy_inputs(target, drafter, width, state)
    drafts = Drafts.of(Proposal(tokens, probs, counts))
    return verify_and_commit(inputs, drafts, state)[0]._replace(tokens=state.tokens)
