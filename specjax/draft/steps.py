"""Drafting one token at a time, for as long as some row gains by it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.draft.protocol import Context, Proposal, Unrolled

Carry = TypeVar("Carry")
Predict = Callable[[Carry, Array, Array, Array], tuple[Float[Array, "batch vocab"], Carry]]

_MOST_UNROLLED = 8
"""Each unrolled step is compiled again. With more, the host launches a graph for each step, but
still reads nothing back."""


def starting(context: Context) -> Bool[Array, " batch"]:
    """The rows that take a first step."""
    return context.worth(_unknown(context), jnp.int32(0), context.limits > 0)


def one_by_one(
    context: Context,
    predict: Predict[Carry],
    carry: Carry,
    platform: str,
    first: Predict[Carry] | None = None,
) -> tuple[Proposal, Carry]:
    """`predict(carry, tokens, positions, going)` reads each row's latest token, drafted or not,
    and gives the logits of the next. `first` takes its place in the first slot.

    A GPU takes every step, since to end early the host would have to wait for each one.
    """

    def extend(predict: Predict[Carry], loop: tuple[Any, ...]) -> tuple[Any, ...]:
        slot, going, token, drafts, carry = loop
        logits, carry = predict(carry, token, context.lengths - 1 + slot, going)
        logits = context.allowed(logits, drafts.tokens, slot)
        token, q = context.sample(logits, drafts.tokens, slot)
        confidence = drafts.confidence.at[:, slot].set(_confidence(logits))
        tokens, probs = drafts.tokens.at[:, slot].set(token), drafts.probs.at[:, slot].set(q)
        drafts = Proposal(tokens, probs, drafts.counts + going, confidence)
        going = context.worth(confidence, slot + 1, going & (slot + 1 < context.limits))
        return slot + 1, going, token, drafts, carry

    unknown, counts = _unknown(context), jnp.zeros_like(context.limits)
    probs = jnp.zeros((*unknown.shape, context.vocab_size), jnp.float32)
    drafts = Proposal(jnp.zeros(unknown.shape, jnp.int32), probs, counts, unknown)
    loop: tuple[Any, ...] = jnp.int32(0), starting(context), from_the_end(context, 1), drafts, carry
    steps = context.num_draft
    if first is not None:
        loop, steps = extend(first, loop), steps - 1
    if platform == "gpu":
        unroll = isinstance(context, Unrolled) and context.num_draft <= _MOST_UNROLLED
        loop = lax.fori_loop(0, steps, lambda _, loop: extend(predict, loop), loop, unroll=unroll)
    else:
        loop = lax.while_loop(lambda loop: loop[1].any(), functools.partial(extend, predict), loop)
    return loop[-2], loop[-1]


def from_the_end(context: Context, back: int) -> Int[Array, " batch"]:
    """Each row's token there. The newest is 1 from the end."""
    at = jnp.maximum(context.lengths - back, 0)
    return jnp.take_along_axis(context.tokens, at[:, None], 1)[:, 0]


def _unknown(context: Context) -> Array:
    return jnp.zeros((len(context.lengths), context.num_draft), jnp.float32)


def _confidence(logits: Array) -> Array:
    """A draft that is sure of itself is usually kept, and an unsure one still sometimes."""
    return 0.25 + 0.73 * jnp.exp(logits.max(-1) - jax.nn.logsumexp(logits, -1))
