"""The loss and the acceptance of a draft's logits, at each position of packed rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from specjax import ops
from specjax.distill import losses
from specjax.distill.data.packing import Batch
from specjax.distill.settings import Settings
from specjax.models.config import Config
from specjax.ops.linear import multiply
from specjax.placement import Placement

CHUNK, _ACCELERATOR_CHUNK = 64, 2048
"""The positions whose logits are in memory at once. A CPU skips the chunks that hold no response,
so its are small. An accelerator needs many to outweigh adding up the head's gradient."""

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
    part: str = "all"
    optimizer: str = "adam"
    anchors: int = 1

    @classmethod
    def of(cls, config: Config, placement: Placement, settings: Settings) -> "Objective":
        how = settings.loss, float(settings.temperature), settings.compute_dtype, settings.remat
        what = settings.unroll, settings.part, settings.optimizer, settings.anchors or 1
        return cls(config, placement, *how, *what)


class Labels(NamedTuple):
    """What the target says of the token after each position."""

    response: Bool[Array, "*positions"]
    columns: Int[Array, "*positions top"]
    """The column of the logits for each of its top tokens, or -1 if there is none."""
    logprobs: Float[Array, "*positions top"]
    written: Bool[Array, "*positions top"]
    """Whether each is the one that comes next in the text."""
    weight: Float[Array, "*positions"] | None = None
    """That of each position's loss, if they differ."""

    @classmethod
    def of(cls, batch: Batch, shortlist: Int[Array, " kept"] | None = None) -> "Labels":
        columns = batch.top_tokens if shortlist is None else columns_of(shortlist, batch.top_tokens)
        written = batch.top_tokens == jnp.roll(batch.tokens, -1, 1)[..., None]
        return cls(batch.response, columns, batch.top_logprobs, written)


class Comparison(NamedTuple):
    """The draft against the target. Only the responses count, and only the loss has a gradient."""

    loss: Float[Array, ""]
    """The sum over all positions."""
    alpha: Float[Array, "*positions"]
    accepted: Float[Array, "*positions"]
    """The chance that the token which the target wrote came as an accepted draft: min(1, q / p)."""


class Sums(NamedTuple):
    """Totals over the response tokens. A model has one slot here, since it drafts all alike."""

    loss: Float[Array, "*rows"]
    """Only its sum over the rows has a meaning."""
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
    states: Float[Array, "rows length width"],
    head: PyTree,
    learns_head: bool,
    labels: Labels,
    beside: PyTree = None,
) -> Comparison:
    """Compares the logits that `head` makes of the draft's normed states with the target's scores.

    The responses go first, a chunk at a time. With a frozen matrix `beside` it, `head` takes only
    the states' last features, and the logits are the sum of the two products.
    """
    size = CHUNK if objective.placement.platform == "cpu" else _ACCELERATOR_CHUNK
    order = jnp.argsort(~labels.response.ravel(), stable=True)
    size = min(size, len(order))

    def in_chunks(x: Array) -> Array:
        flat = jnp.asarray(x).reshape(-1, *x.shape[2:]).at[order].get(unique_indices=True)
        padding = [(0, -len(flat) % size)] + [(0, 0)] * (flat.ndim - 1)
        return jnp.pad(flat, padding).reshape(-1, size, *x.shape[2:])

    def in_rows(x: Array) -> Array:
        return jax.lax.stop_gradient(x).ravel()[jnp.argsort(order)].reshape(labels.response.shape)

    chunks = jax.tree.map(in_chunks, (states, labels))
    loss, alpha, accepted = _compare_chunks(objective, learns_head, head, beside, *chunks)
    return Comparison(loss, in_rows(alpha), in_rows(accepted))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _compare_chunks(
    objective: Objective,
    learns_head: bool,
    head: PyTree,
    beside: PyTree,
    states: Array,
    labels: Labels,
) -> Comparison:
    """A chunk's gradient is taken while its logits are at hand, so they are made only once."""
    return _walk(objective, {}, head, beside, states, labels)[0]


def _forward(
    objective: Objective,
    learns_head: bool,
    head: PyTree,
    beside: PyTree,
    states: Array,
    labels: Labels,
) -> tuple[Comparison, tuple[PyTree, None, Array]]:
    zeros = {"states": jnp.zeros_like(states)}
    zeros |= {"head": jnp.zeros(head.shape, jnp.float32)} if learns_head else {}
    found, sums = _walk(objective, zeros, head, beside, states, labels)
    return found, (sums["head"].astype(head.dtype) if learns_head else None, None, sums["states"])


def _backward(_: Objective, __: bool, gradients: PyTree, of_result: Comparison) -> PyTree:
    return *jax.tree.map(lambda x: (x * of_result.loss).astype(x.dtype), gradients), None


_compare_chunks.defvjp(_forward, _backward)


def _walk(
    objective: Objective,
    zeros: dict[str, Array],
    head: PyTree,
    beside: PyTree,
    states: Array,
    labels: Labels,
) -> tuple[Comparison, dict[str, Array]]:
    """Also adds up the loss's gradient for those of "head" and "states" that `zeros` has."""

    def add_chunk(i: Array, sums: tuple[Comparison, dict[str, Array]]) -> PyTree:
        (total, gradients), given = sums, {"head": head, "states": states[i]}

        def loss(varied: dict[str, Array]) -> tuple[Array, Comparison]:
            inputs, own = given | varied, jax.tree.map(lambda x: x[i], labels)
            logits = _logits(inputs["states"], inputs["head"], beside)
            found = compare_logits(objective, ops.soft_cap(logits, objective.config.logit_cap), own)
            return found.loss, found

        new, found = jax.grad(loss, has_aux=True)({name: given[name] for name in gradients})
        added = {
            name: x + new[name] if name == "head" else x.at[i].set(new[name])
            for name, x in gradients.items()
        }
        alpha, accepted = (
            total.alpha.at[i].set(found.alpha),
            total.accepted.at[i].set(found.accepted),
        )
        return Comparison(total.loss + found.loss, alpha, accepted), added

    # With a count that the data decides, a GPU's host would have to wait for each test.
    on_cpu, blank = objective.placement.platform == "cpu", jnp.zeros(states.shape[:2], jnp.float32)
    count = labels.response.any(-1).sum() if on_cpu else len(states)
    return jax.lax.fori_loop(0, count, add_chunk, (Comparison(jnp.float32(0), blank, blank), zeros))


def _logits(states: Array, head: PyTree, beside: PyTree) -> Array:
    if beside is None:
        return multiply(states, head)
    first, last = jnp.split(states, [states.shape[-1] - head.shape[1]], -1)
    return multiply(first, beside) + multiply(last, head)


def columns_of(shortlist: Array | np.ndarray, tokens: Array | np.ndarray) -> Array:
    """Each token's place in the shortlist, or -1."""
    places = jnp.searchsorted(shortlist, tokens)
    return jnp.where(jnp.take(shortlist, places, mode="clip") == tokens, places, -1)


def compare_logits(
    objective: Objective, logits: Float[Array, "positions vocab"], labels: Labels
) -> Comparison:
    """Compares p and q over the target's top tokens, with all the others as one more outcome."""
    response, columns, top_logprobs, written, weight = labels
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
    loss, alpha, accepted = (jnp.where(response, x, 0.0) for x in (loss, alpha, accepted))
    return Comparison((loss if weight is None else loss * weight).sum(), alpha, accepted)


def _with_rest(logprobs: Array) -> Array:
    """Appends the log of the probability that the given outcomes leave over."""
    rest = jnp.maximum(1 - jnp.exp(logprobs).sum(-1, keepdims=True), _RESOLUTION)
    return jnp.concatenate([logprobs, jnp.log(rest)], -1)
