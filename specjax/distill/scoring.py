"""A draft against the target at each position of packed rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from specjax.distill import losses
from specjax.distill.data.packing import Batch
from specjax.models.config import Config

CHUNK = 256
"""Positions whose logits are in memory at once."""

_RESOLUTION = 1e-6  # of one minus a float32 sum of probabilities


class Objective(NamedTuple):
    """What a step is compiled for."""

    config: Config
    loss: str
    temperature: float
    dtype: str = "float32"
    remat: bool = False
    mesh: Mesh | None = None
    unroll: int = 1


class Marks(NamedTuple):
    """Zero outside the responses."""

    loss: Float[Array, "*positions"]
    alpha: Float[Array, "*positions"]
    drafted: Float[Array, "*positions"]
    """The chance that the token which the target wrote came as a draft: min(1, q / p)."""


class Sums(NamedTuple):
    """Over the response tokens. A model has one slot, since it drafts all alike."""

    loss: Float[Array, "*rows"]
    tokens: Int[Array, "*rows"]
    overlap: Float[Array, "*rows slots"]
    judged: Float[Array, "*rows slots"]

    @property
    def alpha(self) -> float:
        return float(self.overlap.sum()) / max(float(self.judged.sum()), 1)


def mark(
    objective: Objective,
    logits_of: Callable[[Array, Array], Array],
    states: Float[Array, "rows length width"],
    shortlist: Int[Array, " kept"] | None,
    batch: Batch,
) -> Marks:
    """`logits_of` takes some states, and which of them are of a response."""
    columns = batch.top_tokens if shortlist is None else _columns(shortlist, batch.top_tokens)
    written = batch.top_tokens == jnp.roll(batch.tokens, -1, 1)[..., None]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def score(chunk: tuple[Array, ...]) -> Marks:
        x, *labels = chunk
        return _score(objective, logits_of(x, labels[-1]), *labels)

    chunks = tuple(map(_chunks, (states, columns, batch.top_logprobs, written, batch.response)))
    size, shape = batch.tokens.size, batch.tokens.shape
    return jax.tree.map(lambda x: x.ravel()[:size].reshape(shape), lax.map(score, chunks))


def _columns(shortlist: Array, tokens: Array) -> Array:
    """Each token's place in the shortlist, or -1."""
    places = jnp.searchsorted(shortlist, tokens)
    return jnp.where(shortlist.take(places, mode="clip") == tokens, places, -1)


def _chunks(x: Array) -> Array:
    flat = x.reshape(-1, *x.shape[2:])
    size = min(CHUNK, len(flat))
    padding = [(0, -len(flat) % size)] + [(0, 0)] * (flat.ndim - 1)
    return jnp.pad(flat, padding).reshape(-1, size, *x.shape[2:])


def _score(
    objective: Objective,
    logits: Array,
    columns: Array,
    top_logprobs: Array,
    written: Array,
    response: Array,
) -> Marks:
    """Compares the two over the target's top tokens, with all the others as one more outcome."""
    scaled = logits / (objective.temperature or 1)  # a greedy q would have no gradient
    picked = jnp.take_along_axis(scaled, columns, -1) - jax.nn.logsumexp(scaled, -1, keepdims=True)
    log_q = _with_rest(jnp.where(columns >= 0, picked, -jnp.inf))
    log_p = _with_rest(jnp.where(response[:, None], top_logprobs, 0))
    loss = losses.BY_NAME[objective.loss](log_p, log_q)
    if objective.temperature == 0:
        alpha = drafted = logits.argmax(-1) == columns[:, 0]
    else:
        outcome = jnp.where(written.any(-1), written.argmax(-1), written.shape[-1])[:, None]
        alpha = losses.acceptance(log_p, log_q)
        drafted = jnp.exp(jnp.take_along_axis(log_q - log_p, outcome, -1)[:, 0].clip(max=0))
    return Marks(*(jnp.where(response, x, 0.0) for x in (loss, alpha, drafted)))


def _with_rest(logprobs: Array) -> Array:
    rest = jnp.maximum(1 - jnp.exp(logprobs).sum(-1, keepdims=True), _RESOLUTION)
    return jnp.concatenate([logprobs, jnp.log(rest)], -1)
