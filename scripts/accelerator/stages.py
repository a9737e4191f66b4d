"""The seconds of a round's stages. Each repeats on the device, so that no dispatch is timed."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

import jax
import jax.numpy as jnp

import specjax
from accelerator.limits import fastest
from specjax.decode.drafting import Drafts, draft
from specjax.decode.inputs import RoundInputs
from specjax.decode.prefill import empty_state
from specjax.decode.round import verify_and_commit
from specjax.models import as_target

CONTEXT, CAPACITY = 256, 512

_REPEATS = 8
_BLOCK = specjax.verify.verifier("block")


@functools.partial(jax.tree_util.register_dataclass, data_fields=["logits"], meta_fields=["mesh"])
@dataclass(frozen=True)
class _Free:
    """A target that costs nothing, to time the rest of its half of the round."""

    logits: jax.Array
    mesh: object

    context_length = CAPACITY

    def init_cache(self, batch, capacity):
        return ()

    @property
    def vocab_size(self):
        return self.logits.shape[-1]

    def __call__(self, tokens, positions, cache):
        return self.logits[(tokens + positions) % len(self.logits)], cache


def time_stages(target, drafter, batch: int, ks: list[int]) -> tuple[list[dict], float]:
    """For each k, and for 0, at temperature 1. Also returns the seconds spent compiling."""
    start, state = perf_counter(), _start(target, drafter, batch)
    logits = jax.random.normal(jax.random.key(0), (8, target.vocab_size))
    free = target.placement.put(as_target(_Free(logits, target.mesh)))
    stages = {"draft": (_draft, target), "check": (_check, target), "sampling": (_check, free)}
    given = {k: target.placement.put(_inputs(batch, k, target.vocab_size)) for k in (0, *ks)}
    lowered = {
        (k, name): _repeat.lower(stage, model, drafter, *given[k], state)
        for k in (0, *ks)
        for name, (stage, model) in stages.items()
        if k or name != "draft"
    }
    how = target.placement.compiler_options(target, drafter)
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda program: program.compile(how), lowered.values()))
    compiling, seconds = perf_counter() - start, {(0, "draft"): 0.0}
    filters = dict.fromkeys(given, 0.0)

    def turn(program, model, inputs):
        nonlocal state
        state = program(model, drafter, *inputs, state)
        return state

    for (k, name), program in zip(lowered, programs, strict=True):
        seconds[k, name] = fastest(turn, program, stages[name][1], given[k]) / _REPEATS
        if name != "check":  # its filters are those of "sampling"
            inputs = target.placement.put(_inputs(batch, k, target.vocab_size, top_k=50, top_p=0.9))
            filtered = fastest(turn, program, stages[name][1], inputs) / _REPEATS
            filters[k] += max(0, filtered - seconds[k, name])
    rows = [
        {
            "k": k,
            "draft": seconds[k, "draft"],
            "verify": max(0, seconds[k, "check"] - seconds[k, "sampling"]),
            "sampling": min(seconds[k, "check"], seconds[k, "sampling"]),
            "filters": filters[k],
        }
        for k in (0, *ks)
    ]
    return rows, compiling


@jax.jit(static_argnums=2)
def _start(target, drafter, batch):
    return empty_state(jax.random.split(jax.random.key(0), batch), target, drafter, CAPACITY, 0)


def _inputs(batch, k, vocab, **filters):
    """As arguments, so that the compiler can take no shortcut that decoding lacks."""
    options = specjax.Options(temperature=1.0, num_draft=k, max_new_tokens=CAPACITY, **filters)
    return options.for_rows(batch), jnp.full((batch, k, vocab), 1 / vocab)


@jax.jit(static_argnums=0, donate_argnames="state")
def _repeat(stage, target, drafter, options, probs, state):
    lengths = jnp.full_like(state.lengths, CONTEXT)
    state = state._replace(lengths=lengths, status=jnp.zeros_like(state.status))
    state = state._replace(draft=state.draft._replace(filled=lengths))
    once = functools.partial(stage, target, drafter, options, probs)
    return target.placement.by_rows(jax.lax.fori_loop(0, _REPEATS, lambda _, s: once(s), state))


def _draft(target, drafter, options, _, state):
    made, state = draft(RoundInputs(target, drafter, _BLOCK, options), state)
    # The distributions are read, or the compiler would not store them.
    unsure = made.probs.sum() == 0
    return state._replace(tokens=state.tokens + unsure)


def _check(target, drafter, options, probs, state):
    tokens = state.lengths[:, None] + jnp.arange(options.num_draft)[None]
    counts = jnp.full_like(state.lengths, options.num_draft)
    made = Drafts.of(specjax.draft.Proposal(tokens, probs, counts))
    return verify_and_commit(RoundInputs(target, drafter, _BLOCK, options), made, state)[0]
