"""A model's view of tokens that are already written: one teacher-forced pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.errors import NumericalError
from specjax.generation.capacity import bucket
from specjax.generation.request import Request
from specjax.models import Model
from specjax.ops import PADDING, peak
from specjax.sampling import History, Options, adjust

Summary = Callable[[Array, Array, Any], Any]

_CHUNK = 64


def teacher_forced(
    target: Model, request: Request, tokens: np.ndarray, summary: Summary, extra: Any = None
) -> Any:
    """`summary(logits, tokens, extra)` of the output's tokens, a chunk at a time, joined.

    The logits are after the request's bias, penalties and minimum length.
    """
    start, text = len(request.tokens), np.concatenate([request.tokens, tokens]).astype(np.int32)
    capacity = bucket(len(text), target)
    padded, cache, parts = np.pad(text, (0, capacity - len(text))), _empty(target, capacity), []
    for at in range(0, start - 1, _CHUNK):
        cache = _read(target, cache, padded, at, start - 1)
    for at in range(start - 1, len(text) - 1, _CHUNK):
        span = padded, at, len(text) - 1
        part, cache = _score(target, cache, *span, start, request.options, summary, extra)
        parts.append(part)
    sound, found = jax.tree.map(lambda *x: np.concatenate(x)[: len(tokens)], *parts)
    if not sound.all():
        raise NumericalError("The target's logits were NaN or infinite. Try bfloat16 or float32.")
    return found


@jax.jit(static_argnums=1)
def _empty(target: Model, capacity: int) -> Any:
    return target.init_cache(1, capacity)


def _chunk(target: Model, cache: Any, text: Array, at: Array, end: Array) -> tuple[Array, Any]:
    places = at + jnp.arange(_CHUNK, dtype=jnp.int32)[None]
    return target(text.take(places, mode="clip"), jnp.where(places < end, places, PADDING), cache)


@jax.jit(donate_argnames="cache")
def _read(target: Model, cache: Any, text: Array, at: Array, end: Array) -> Any:
    return _chunk(target, cache, text, at, end)[1]


@jax.jit(static_argnames="summary", donate_argnames="cache")
def _score(
    target: Model,
    cache: Any,
    text: Array,
    at: Array,
    end: Array,
    start: Array,
    options: Options,
    summary: Summary,
    extra: Any,
) -> tuple[Any, Any]:
    logits, cache = _chunk(target, cache, text, at, end)
    slots = jnp.arange(_CHUNK, dtype=jnp.int32)
    following = text.take(at + 1 + slots, mode="clip")
    history = History(text[None], start[None], at[None] + 1)
    logits = adjust(logits, options.for_rows(1), history, following[None], slots)[0]
    sound = jnp.isfinite(peak(logits))
    return (sound, summary(logits, following, extra)), cache
