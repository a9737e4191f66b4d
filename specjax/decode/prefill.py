"""The first state: prompts read into both caches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int, Key

from specjax import draft
from specjax.decode.parts import check_bias, check_options, check_target, run_target
from specjax.decode.state import Counts, State, Status
from specjax.draft.choice import Choice
from specjax.errors import OptionError, PromptError
from specjax.mesh import by_rows, mesh_of
from specjax.models import Model
from specjax.ops import PADDING
from specjax.placement import platform_of
from specjax.sampling import Options

CHUNK = 128
"""Tokens of a prompt read in one pass. It bounds memory, and one program serves all lengths."""
_ACCELERATOR_CHUNK = 512
"""With fewer, an accelerator would wait for its weights."""


def init(
    keys: Key[Array, "*batch"],
    target: Model,
    drafter: Choice,
    tokens: Int[ArrayLike, "batch width"],
    lengths: Int[ArrayLike, " batch"],
    options: Options,
    *,
    capacity: int | None = None,
) -> State:
    """Reads a batch of prompts, padded on the right, and returns the state before any round.

    `keys` has one key for each row, or is one key to split among them. `capacity` is the most
    tokens that a row can hold, prompt included. It is a shape: by default the prompts' width plus
    `options.max_new_tokens`, so it must be given when that option is traced.
    """
    check_target(target)
    drafter = draft.drafter(drafter, target)
    options = check_options(options).checked()
    capacity = _capacity(target, tokens, lengths, options, capacity)
    _check_values(target, tokens, lengths, capacity)
    check_bias(options, target.vocab_size)
    tokens, lengths = jnp.asarray(tokens, jnp.int32)[:, :capacity], jnp.asarray(lengths, jnp.int32)
    keys = _row_keys(keys, len(lengths))
    state = empty_state(keys, target, drafter, capacity, options.top_logprobs)
    state = read_prompts(target, drafter, state, tokens, lengths, jnp.int32(0))
    return by_rows(mesh_of(target), state)


def read_prompts(
    target: Model,
    drafter: draft.Drafter | None,
    state: State,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    known: Int[Array, ""],
) -> State:
    """Starts the rows of an empty state, whose caches already hold the first `known` tokens."""
    valid = (lengths > 0) & (lengths < state.tokens.shape[1]) & (lengths <= tokens.shape[1])
    lengths = jnp.where(valid, lengths, 0)
    prompts = jnp.where(jnp.arange(tokens.shape[1])[None] < lengths[:, None], tokens, 0)
    valid &= ((prompts >= 0) & (prompts < target.vocab_size)).all(-1)
    cache, draft_state = _read(
        target, drafter, prompts, known, lengths - 1, (state.cache, state.draft)
    )
    return state._replace(
        tokens=state.tokens.at[:, : tokens.shape[1]].set(prompts),
        lengths=lengths,
        prompt_lengths=lengths.copy(),  # one buffer cannot be donated twice
        status=jnp.where(valid, int(Status.RUNNING), int(Status.INVALID)).astype(jnp.int32),
        cache=cache,
        draft=draft_state,
    )


def empty_state(
    keys: Array, target: Model, drafter: draft.Drafter | None, capacity: int, top: int
) -> State:
    """A batch of finished rows that hold nothing."""
    batch, top = len(keys), min(top, target.vocab_size)
    state = State(
        keys=keys,
        tokens=jnp.zeros((batch, capacity), jnp.int32),
        lengths=jnp.zeros(batch, jnp.int32),
        prompt_lengths=jnp.zeros(batch, jnp.int32),
        logprobs=jnp.zeros((batch, capacity), jnp.float32),
        sampling_logprobs=jnp.zeros((batch, capacity), jnp.float32),
        top_tokens=jnp.zeros((batch, capacity, top), jnp.int32),
        top_logprobs=jnp.zeros((batch, capacity, top), jnp.float32),
        status=jnp.full(batch, int(Status.LENGTH), jnp.int32),
        counts=Counts(*(jnp.zeros(batch, kind) for kind in [jnp.int32] * 4 + [jnp.float32] * 2)),
        cache=target.init_cache(batch, capacity),
        draft=None if drafter is None else drafter.init(batch, capacity),
    )
    return by_rows(mesh_of(target), state)


@jax.named_scope("prefill")
def _read(
    target: Model,
    drafter: draft.Drafter | None,
    tokens: Array,
    start: Array,
    ends: Array,
    caches: tuple[Any, Any],
) -> tuple[Any, Any]:
    size = min(CHUNK if platform_of(target) == "cpu" else _ACCELERATOR_CHUNK, tokens.shape[1])

    def read_chunk(chunk: Array, caches: tuple[Any, Any]) -> tuple[Any, Any]:
        at = start + chunk * size + jnp.arange(size, dtype=jnp.int32)
        piece = jnp.take(tokens, at, axis=1, mode="clip")
        positions = jnp.where(at[None] < ends[:, None], at[None], PADDING)
        _, hidden, cache = run_target(target, drafter, piece, positions, caches[0])
        if drafter is None:
            return cache, None
        return cache, drafter.prefill(caches[1], draft.Span(piece, positions, hidden))

    return lax.fori_loop(jnp.int32(0), (ends.max() - start + size - 1) // size, read_chunk, caches)


def _capacity(target: Model, tokens: Any, lengths: Any, options: Options, given: int | None) -> int:
    try:
        tokens, lengths = jnp.asarray(tokens), jnp.asarray(lengths)
    except (TypeError, ValueError) as error:
        raise PromptError("init takes rows of token ids, padded to one width.") from error
    whole = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (tokens, lengths))
    if not whole or tokens.ndim != 2 or not tokens.size or lengths.shape != tokens.shape[:1]:
        raise PromptError(
            "init takes integer tokens [batch, width] and lengths [batch], not "
            f"{tokens.dtype}{list(tokens.shape)} and {lengths.dtype}{list(lengths.shape)}."
        )
    if given is None:
        if isinstance(options.max_new_tokens, jax.core.Tracer):
            raise OptionError("max_new_tokens is traced, so init needs capacity= for its shapes.")
        given = tokens.shape[1] + int(options.max_new_tokens.max())
    if not isinstance(given, int | np.integer) or given < 2:
        raise OptionError(f"capacity must be a whole number, 2 or more, not {given!r}.")
    return min(int(given), target.context_length)


def _check_values(target: Model, tokens: Any, lengths: Any, capacity: int) -> None:
    """Traced prompts cannot raise an error, so their bad rows start as INVALID instead."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((tokens, lengths))):
        return
    for row, length in zip(np.asarray(tokens), np.asarray(lengths), strict=True):
        most = min(len(row), capacity - 1)
        if not 0 < length <= most:
            raise PromptError(f"A prompt's length must be from 1 to {most}, not {length}.")
        if row[:length].min() < 0 or row[:length].max() >= target.vocab_size:
            raise PromptError(f"A prompt has an id outside the vocabulary of {target.vocab_size}.")


def _row_keys(keys: Array, batch: int) -> Array:
    try:
        keys = jax.random.wrap_key_data(keys) if keys.dtype == jnp.uint32 else keys
        jax.random.key_data(keys)
    except (AttributeError, TypeError) as error:
        raise OptionError(f"init takes keys from jax.random.key, not {keys!r}.") from error
    if keys.shape not in ((), (batch,)):
        raise OptionError(f"init takes one key or {batch}, one for each row, not {keys.shape}.")
    return keys.copy() if keys.shape else jax.random.split(keys, batch)
