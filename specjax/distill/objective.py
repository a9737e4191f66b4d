"""The loss and the acceptance of a draft's logits, at each position of packed rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.distill import losses
from specjax.distill.data.packing import Batch
from specjax.distill.settings import Settings
from specjax.models.config import Config
from specjax.placement import Placement

CHUNK = 256
"""The number of positions whose logits are in memory at once."""

_RESOLUTION = 1e-6
"""One minus a float32 sum of probabilities is only rounding error below this."""


class Objective(NamedTuple):
    """All that a step is compiled for. `config` is the draft's, and the rest are `Settings`."""

    config: Config
    placement: Placement
    loss: str
    temperature: float
    dtype: str = "float32"
    remat: bool = False
    unroll: int = 1

    @classmethod
    def of(cls, config: Config, placement: Placement, settings: Settings) -> "Objective":
        how = settings.loss, float(settings.temperature), settings.compute_dtype, settings.remat
        return cls(config, placement, *how, settings.unroll)


class Comparison(NamedTuple):
    """The draft against the target at each position. All are zero outside the responses."""

    loss: Float[Array, "*positions"]
    alpha: Float[Array, "*positions"]
    accepted: Float[Array, "*positions"]
    """The chance that the token which the target wrote came as an accepted draft: min(1, q / p)."""


class Sums(NamedTuple):
    """Totals over the response tokens. A model has one slot here, since it drafts all alike."""

    loss: Float[Array, "*rows"]
    tokens: Int[Array, "*rows"]
    overlap: Float[Array, "*rows slots"]
    """The expected number of drafts that the decoder would accept in each slot."""
    verified: Float[Array, "*rows slots"]
    """The expected number that it would verify."""

    @property
    def alpha(self) -> float:
        return float(self.overlap.sum()) / max(float(self.verified.sum()), 1)


def compare(
    objective: Objective,
    logits_of: Callable[[Array, Array], Array],
    states: Float[Array, "rows length width"],
    shortlist: Int[Array, " kept"] | None,
    batch: Batch,
) -> Comparison:
    """Compares the draft's final `states` with the batch's scores, a chunk of logits at a time.

    `logits_of` takes a chunk of states, and a mask of those that are in a response.
    """
    columns = batch.top_tokens if shortlist is None else _columns(shortlist, batch.top_tokens)
    written = batch.top_tokens == jnp.roll(batch.tokens, -1, 1)[..., None]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def compare_chunk(chunk: tuple[Array, ...]) -> Comparison:
        states, response, *labels = chunk
        return _compare_logits(objective, logits_of(states, response), response, *labels)

    chunks = tuple(map(_chunks, (states, batch.response, columns, batch.top_logprobs, written)))
    size, shape = batch.tokens.size, batch.tokens.shape
    found = jax.lax.map(compare_chunk, chunks)
    return jax.tree.map(lambda x: x.ravel()[:size].reshape(shape), found)


def _columns(shortlist: Array, tokens: Array) -> Array:
    """Each token's place in the shortlist, or -1."""
    places = jnp.searchsorted(shortlist, tokens)
    return jnp.where(shortlist.take(places, mode="clip") == tokens, places, -1)


def _chunks(x: Array) -> Array:
    """Reshapes [rows, length, ...] to [chunks, CHUNK, ...], padding the last chunk with zeros."""
    flat = x.reshape(-1, *x.shape[2:])
    size = min(CHUNK, len(flat))
    padding = [(0, -len(flat) % size)] + [(0, 0)] * (flat.ndim - 1)
    return jnp.pad(flat, padding).reshape(-1, size, *x.shape[2:])


def _compare_logits(
    objective: Objective,
    logits: Array,
    response: Array,
    columns: Array,
    top_logprobs: Array,
    written: Array,
) -> Comparison:
    """Compares p and q over the target's top tokens, with all the others as one more outcome.

    For each top token, `columns` gives its column of the logits, and `written` says whether it is
    the one that comes next in the text.
    """
    scaled = logits / (objective.temperature or 1)  # a greedy q would have no gradient
    picked = jnp.take_along_axis(scaled, columns, -1) - jax.nn.logsumexp(scaled, -1, keepdims=True)
    log_q = _with_rest(jnp.where(columns >= 0, picked, -jnp.inf))
    log_p = _with_rest(jnp.where(response[:, None], top_logprobs, 0))
    loss = losses.BY_NAME[objective.loss](log_p, log_q)
    if objective.temperature == 0:
        alpha = accepted = logits.argmax(-1) == columns[:, 0]
    else:
        outcome = jnp.where(written.any(-1), written.argmax(-1), written.shape[-1])[:, None]
        alpha = losses.acceptance(log_p, log_q)
        accepted = jnp.exp(jnp.take_along_axis(log_q - log_p, outcome, -1)[:, 0].clip(max=0))
    return Comparison(*(jnp.where(response, x, 0.0) for x in (loss, alpha, accepted)))


def _with_rest(logprobs: Array) -> Array:
    """Appends the log of the probability that the given outcomes leave over."""
    rest = jnp.maximum(1 - jnp.exp(logprobs).sum(-1, keepdims=True), _RESOLUTION)
    return jnp.concatenate([logprobs, jnp.log(rest)], -1)
