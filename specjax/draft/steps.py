"""Drafting one token at a time, for as long as some row gains by it."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from specjax.draft.protocol import Context, FixedSteps, Proposal, Unrolled

Carry = TypeVar("Carry")
Predict = Callable[[Carry, Array, Array, Array], tuple[Float[Array, "batch vocab"], Carry]]

_MOST_UNROLLED = 8
"""Each unrolled step is compiled again. With more, the host launches a graph for each step, but
still reads nothing back."""
_CONFIDENCE_FLOOR, _CONFIDENCE_SLOPE = 0.25, 0.73
"""A rough line from q's largest probability to the chance of acceptance: an unsure draft is still
kept sometimes, and a sure one not quite always. `auto` calibrates it as it goes."""


class _Loop(NamedTuple):
    slot: Int[Array, ""]
    drafting: Bool[Array, " batch"]
    token: Int[Array, " batch"]
    """Each row's latest, drafted or not."""
    proposal: Proposal
    confidence: Float[Array, "batch k"]
    carry: PyTree


def starting(context: Context) -> Bool[Array, " batch"]:
    """The rows that take a first step."""
    return context.should_draft(_zeros(context), jnp.int32(0), context.limits > 0)


def one_by_one(
    context: Context,
    predict: Predict[Carry],
    carry: Carry,
    first: Predict[Carry] | None = None,
    confidence_in: Callable[[Carry], Float[Array, " batch"] | None] = lambda carry: None,
) -> tuple[Proposal, Carry]:
    """Drafts autoregressively.

    `predict(carry, tokens, positions, drafting)` reads each row's latest token, and returns the
    logits of the next with a new carry. `first` takes its place in the first slot. A drafter
    that judges its own drafts gives `confidence_in`, which reads that judgement from the new carry.
    """
    # The mask is applied here, for the confidence's sake. A sampler with the same one can skip it.
    halves: PyTree = context.sample
    sample = halves.after_mask if getattr(halves, "mask", None) == context.allowed else halves

    def extend(predict: Predict[Carry], loop: _Loop) -> _Loop:
        slot, (tokens, probs, counts, *_) = loop.slot, loop.proposal
        logits, carry = predict(loop.carry, loop.token, context.lengths - 1 + slot, loop.drafting)
        logits = context.allowed(logits, tokens, slot)
        token, q = sample(logits, tokens, slot)
        if (chance := confidence_in(carry)) is None:
            largest = jnp.exp(logits.max(-1) - jax.nn.logsumexp(logits, -1))
            chance = _CONFIDENCE_FLOOR + _CONFIDENCE_SLOPE * largest
        confidence = loop.confidence.at[:, slot].set(chance)
        tokens, probs = tokens.at[:, slot].set(token), probs.at[:, slot].set(q)
        able = loop.drafting & (slot + 1 < context.limits)
        drafting = context.should_draft(confidence, slot + 1, able)
        proposal = Proposal(tokens, probs, counts + loop.drafting)
        return _Loop(slot + 1, drafting, token, proposal, confidence, carry)

    zeros, steps = _zeros(context), context.num_draft
    probs = jnp.zeros((*zeros.shape, context.vocab_size), jnp.float32)
    empty = Proposal(zeros.astype(jnp.int32), probs, jnp.zeros_like(context.limits))
    loop = _Loop(jnp.int32(0), starting(context), from_the_end(context, 1), empty, zeros, carry)
    if first is not None:
        loop, steps = extend(first, loop), steps - 1
    loop = take_steps(
        context, steps, lambda x: x.drafting, functools.partial(extend, predict), loop
    )
    return loop.proposal._replace(confidence=loop.confidence), loop.carry


def take_steps(
    context: Context,
    steps: int,
    drafting: Callable[[Carry], Array],
    step: Callable[[Carry], Carry],
    loop: Carry,
) -> Carry:
    """A GPU takes all the steps. Any other device stops once no row is `drafting`."""
    if not isinstance(context, FixedSteps):
        return lax.while_loop(lambda loop: drafting(loop).any(), step, loop)
    unroll = isinstance(context, Unrolled) and context.num_draft <= _MOST_UNROLLED
    return lax.fori_loop(0, steps, lambda _, loop: step(loop), loop, unroll=unroll)


def from_the_end(context: Context, back: int) -> Int[Array, " batch"]:
    """Each row's token that is `back` from its end. The newest is 1 from the end."""
    at = jnp.maximum(context.lengths - back, 0)
    return jnp.take_along_axis(context.tokens, at[:, None], 1)[:, 0]


def _zeros(context: Context) -> Float[Array, "batch k"]:
    return jnp.zeros((len(context.lengths), context.num_draft), jnp.float32)
