"""The gated delta rule (Yang et al., arXiv 2412.06464), on a state that can undo a draft.

Each head has a matrix S. A token with key k, value v, log decay g and strength beta does::

    S = exp(g) S,    d = beta (v - S'k),    S = S + k d',    and its query q reads S'q.

Plain JAX takes a chunk of tokens at once, so that a round has no loop. The CPU kernels take one.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.ops import native
from specjax.ops.block import Positions
from specjax.ops.caches import read_rows
from specjax.ops.pointwise import Norm, apply
from specjax.ops.replay import UNDO, Plan, Recurrence, remember

_CHUNK = 64
"""The paper's chunk. Its work within a chunk is quadratic, and between chunks it is serial."""
_LENGTH_EPSILON = 1e-6
"""Added to a key's squared length, as in training."""

_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class _Steps(NamedTuple):
    queries: Float[Array, "batch heads tokens keys"]
    keys: Float[Array, "batch heads tokens keys"]
    values: Float[Array, "batch heads tokens values"]
    log_decays: Float[Array, "batch heads tokens 1"]
    strengths: Float[Array, "batch heads tokens 1"]


def with_delta_rule(
    state: Recurrence, key_heads: int, heads: int, key_size: int, value_size: int
) -> Recurrence:
    """An empty state, with room for the rule."""
    batch, features = len(state.folded), key_heads * key_size + heads * (value_size + 2)
    records = jnp.zeros((batch, UNDO, features), jnp.float32)
    states = jnp.zeros((batch, heads, key_size, value_size), jnp.float32)
    return replace(state, records=records, states=states)


def delta_rule(
    state: Recurrence, x: Array, positions: Positions, plan: Plan, norm: Norm
) -> tuple[Float[Array, "batch tokens width"], Recurrence]:
    """What each token's queries read, with each head normed.

    `x` has each token's queries, keys, values, log decays and strengths, side by side.
    """
    assert state.records is not None and state.states is not None
    run = _in_chunks if state.backend == "jax" else functools.partial(_in_kernel, state.backend)
    read, states = run(x, state.records, state.states, plan, norm)
    records = remember(state.records, x[..., -state.records.shape[-1] :], positions, plan)
    return read, replace(state, records=records, states=states)


def _in_kernel(
    isa: str, x: Array, records: Array, states: Array, plan: Plan, norm: Norm
) -> tuple[Array, Array]:
    (batch, heads, key_size, value_size), tokens = states.shape, x.shape[1]
    keys = x.shape[-1] - records.shape[-1]
    features = keys + heads * (value_size + 2)
    if keys <= 0 or keys % key_size or heads % (keys // key_size):
        raise ValueError(f"A state of shape {states.shape} does not suit inputs of {x.shape}.")
    result = jax.ShapeDtypeStruct((batch, tokens, heads * value_size), jnp.float32)
    states = native.operand(states, *states.shape)
    read, states = jax.ffi.ffi_call(
        "specjax_delta_rule",
        (result, states),
        input_output_aliases={4: 1},
        vmap_method="sequential",
    )(
        native.operand(x, batch, tokens, keys + features),
        native.operand(records, batch, UNDO, features),
        jnp.stack(plan, -1, dtype=jnp.int32).clip(0).reshape(batch, len(plan)),
        native.operand(norm.scale, value_size),
        states,
        isa=isa,
        key_heads=np.int64(keys // key_size),
        epsilon=np.float32(norm.epsilon),
    )
    return read, states


def _in_chunks(
    x: Array, records: Array, states: Array, plan: Plan, norm: Norm
) -> tuple[Array, Array]:
    """The replayed tokens and the block's are one run. Steps past its end change nothing."""
    (batch, tokens, features), keys = x.shape, x.shape[-1] - records.shape[-1]
    chunks = math.ceil((UNDO + tokens) / _CHUNK)
    size = math.ceil((UNDO + tokens) / chunks)
    start, fold, first, end, offset, fresh = (column[:, None] for column in plan)
    at = start + jnp.arange(chunks * size)[None]
    both = jnp.concatenate([jnp.pad(records, ((0, 0), (0, 0), (keys, 0))), x], 1)
    run = read_rows(both, jnp.where(at < first, at % UNDO, UNDO + offset + at - first))
    # A product would spread a NaN to the tokens before it, so it is taken out and put back.
    is_bad = (at < end) & ~jnp.isfinite(run).all(-1)
    first_bad = jnp.where(is_bad, at, end).min(-1, keepdims=True)
    run = jnp.where((at < first_bad)[..., None], run, 0)

    def chunk(carry: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple, Array]:
        (running, saved), (part, to_fold) = carry, given
        read, after = _chunk(running, _steps(part, keys, running.shape))
        saved = jnp.where((to_fold >= 0)[:, None, None, None], after(to_fold), saved)
        return (after(jnp.full_like(to_fold, size)), saved), read

    states = jnp.where(fresh[..., None, None], 0, states)
    parts = run.reshape(batch, chunks, size, features).swapaxes(0, 1)
    to_fold = (fold - start).T - size * jnp.arange(chunks)[:, None]
    (_, states), read = lax.scan(chunk, (states, states), (parts, to_fold), unroll=chunks == 1)
    read = read.transpose(1, 0, 3, 2, 4).reshape(batch, chunks * size, *read.shape[2::2])
    own = first + jnp.arange(tokens)[None] - offset
    read = apply(norm, read_rows(read, own - start)).reshape(batch, tokens, -1)
    read = jnp.where(((own >= first_bad) & (own < end))[..., None], jnp.nan, read)
    return read, jnp.where((first_bad < fold)[..., None, None], jnp.nan, states)


def _steps(x: Array, keys: int, shape: tuple[int, ...]) -> _Steps:
    """Cuts the features into heads, and scales the queries and the keys."""
    batch, heads, key_size, value_size = shape
    cuts = np.cumsum([keys, keys, heads * value_size, heads])
    sizes = key_size, key_size, value_size, 1, 1
    q, k, *rest = (
        part.reshape(batch, x.shape[1], -1, size).swapaxes(1, 2)
        for part, size in zip(jnp.split(x, cuts, -1), sizes, strict=True)
    )
    q, k = (y * lax.rsqrt((y * y).sum(-1, keepdims=True) + _LENGTH_EPSILON) for y in (q, k))
    q, k = (y.repeat(heads // y.shape[1], 1) for y in (q / math.sqrt(key_size), k))
    return _Steps(q, k, *rest)


def _chunk(state: Array, steps: _Steps) -> tuple[Array, functools.partial[Array]]:
    """What the queries read, and a function that gives the state after so many of the tokens.

    With G the running sum of g, and D[t, s] = exp(G[t] - G[s]) for s <= t, the updates d solve
    (I + beta strictly_lower(D * K K')) d = beta (V - exp(G) K S).
    """
    q, k, v, g, beta = steps
    total, lower = jnp.cumsum(g, -2), np.tri(g.shape[-2], dtype=bool)[None, None]
    decays = jnp.exp(jnp.where(lower, total - total.mT, -jnp.inf))
    inverse = _unit_lower_inverse(beta * decays * _product(k, k.mT))
    updates = _product(inverse, beta * (v - jnp.exp(total) * _product(k, state)))
    read = jnp.exp(total) * _product(q, state) + _product(decays * _product(q, k.mT), updates)
    return read, functools.partial(_state_after, state, steps, updates)


def _state_after(state: Array, steps: _Steps, updates: Array, count: Int[Array, " batch"]) -> Array:
    taken = (jnp.arange(updates.shape[-2])[None] < count[:, None])[:, None, :, None]
    total = jnp.cumsum(jnp.where(taken, steps.log_decays, 0), -2)
    keys = jnp.where(taken, jnp.exp(total[..., -1:, :] - total) * steps.keys, 0)
    return jnp.exp(total[..., -1:, :]) * state + _product(keys.mT, updates)


def _unit_lower_inverse(matrix: Float[Array, "batch heads size size"]) -> Array:
    """The inverse of the identity plus a matrix's strictly lower part.

    The inverses of diagonal blocks are joined in pairs. A power series would overflow float32's
    digits when keys repeat, and a triangular solver would break a GPU's graph.
    """
    index = np.arange(size := matrix.shape[-1])
    inverse = jnp.broadcast_to(jnp.eye(size, dtype=matrix.dtype), matrix.shape)
    for level in range((size - 1).bit_length()):
        block = index >> level
        joins = (block[:, None] == block[None] + 1) & (block[:, None] % 2 == 1)
        between = jnp.where(joins[None, None], matrix, 0)
        inverse -= _product(_product(inverse, between), inverse) if level else between
    return inverse
