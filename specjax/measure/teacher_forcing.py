"""A model's logits at tokens that are already written, from one teacher-forced pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
"""Reduces a chunk's logits to a pytree of small arrays, given its tokens and an extra pytree."""

_CHUNK = 64
"""The tokens in one pass: a round number that keeps a large vocabulary's logits small."""


class _Text(NamedTuple):
    """A prompt and its output, and the options that the output was written under."""

    tokens: np.ndarray
    prompt_length: int
    options: Options


def teacher_forced(
    target: Model, request: Request, tokens: np.ndarray, summary: Summary, extra: Any = None
) -> Any:
    """Applies `summary` to the logits at the output `tokens`, and joins the chunks' results.

    The logits have the request's bias, penalties and minimum length applied.
    """
    start, ids = len(request.tokens), np.concatenate([request.tokens, tokens]).astype(np.int32)
    capacity = bucket(len(ids), target)
    text = _Text(np.pad(ids, (0, capacity - len(ids))), start, request.options)
    cache, parts = _new_cache(target, capacity), []
    for at in range(0, start - 1, _CHUNK):
        cache = _prefill(target, cache, text.tokens, at, start - 1)
    for at in range(start - 1, len(ids) - 1, _CHUNK):
        part, cache = _score(target, cache, text, at, len(ids) - 1, summary, extra)
        parts.append(part)
    valid, found = jax.tree.map(lambda *x: np.concatenate(x)[: len(tokens)], *parts)
    if not valid.all():
        raise NumericalError("The target's logits were NaN or infinite. Try bfloat16 or float32.")
    return found


def _read_chunk(target: Model, cache: Any, ids: Array, at: Array, end: Array) -> tuple[Array, Any]:
    places = at + jnp.arange(_CHUNK, dtype=jnp.int32)[None]
    return target(ids.take(places, mode="clip"), jnp.where(places < end, places, PADDING), cache)


@jax.jit(static_argnames="capacity")
def _new_cache(target: Model, capacity: int) -> Any:
    return target.init_cache(1, capacity)


@jax.jit(donate_argnames="cache")
def _prefill(target: Model, cache: Any, ids: Array, at: Array, end: Array) -> Any:
    return _read_chunk(target, cache, ids, at, end)[1]


@jax.jit(static_argnames="summary", donate_argnames="cache")
def _score(
    target: Model, cache: Any, text: _Text, at: Array, end: Array, summary: Summary, extra: Any
) -> tuple[Any, Any]:
    ids, offsets = jnp.asarray(text.tokens), jnp.arange(_CHUNK, dtype=jnp.int32)
    logits, cache = _read_chunk(target, cache, ids, at, end)
    following = ids.take(at + 1 + offsets, mode="clip")
    history = History(ids[None], jnp.asarray(text.prompt_length)[None], at[None] + 1)
    logits = adjust(logits, text.options.for_rows(1), history, following[None], offsets)[0]
    return (jnp.isfinite(peak(logits)), summary(logits, following, extra)), cache
