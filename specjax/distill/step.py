"""One update of the draft, as a pure function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from specjax import ops
from specjax.distill import losses
from specjax.distill.data.packing import Batch
from specjax.distill.student import Student
from specjax.mesh import AXES, shardings, state_specs
from specjax.models.config import Config
from specjax.models.decoder import Decoder

CHUNK = 256
"""Positions whose logits are in memory at once."""

_RESOLUTION = 1e-6  # of one minus a float32 sum of probabilities
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b1=0.9, b2=0.95))


class Objective(NamedTuple):
    """What a step is compiled for."""

    config: Config
    loss: str
    temperature: float
    dtype: str = "float32"
    remat: bool = False
    mesh: Mesh | None = None


class TrainState(NamedTuple):
    student: Student
    moments: Any


class Sums(NamedTuple):
    """Over the response tokens."""

    loss: Float[Array, ""]
    alpha: Float[Array, ""]
    tokens: Int[Array, ""]


@jax.jit(static_argnames="mesh", donate_argnames="student")
def start(student: Student, mesh: Mesh | None = None) -> TrainState:
    return _spread(mesh, TrainState(student, _OPTIMIZER.init(student.weights)))


def _spread(mesh: Mesh | None, tree: Any) -> Any:
    if mesh is None:
        return tree
    return lax.with_sharding_constraint(tree, shardings(mesh, state_specs(mesh, tree)))


@jax.jit(static_argnames="objective", donate_argnames="state")
def train_step(
    objective: Objective, state: TrainState, batches: Batch, learning_rate: Float[Array, ""]
) -> tuple[TrainState, Sums, Float[Array, ""]]:
    """One Adam update on the mean loss of `batches`, whose leading axis is accumulated over.

    Returns the new state, the sums, and the gradient's norm before clipping.
    """
    weights, tokens = state.student.weights, batches.response.sum()

    def loss(weights: Any, batch: Batch) -> tuple[Array, Sums]:
        sums = evaluate(objective, state.student._replace(weights=weights), batch)
        return sums.loss / tokens, sums

    def add(total: Any, batch: Batch) -> tuple[Any, None]:
        total = optax.tree.add(total, jax.grad(loss, has_aux=True)(weights, batch))
        return _spread(objective.mesh, total), None

    first = jax.tree.map(lambda x: x[0], batches)
    if len(batches.tokens) == 1:
        gradient, sums = jax.grad(loss, has_aux=True)(weights, first)
    else:
        zeros = optax.tree.zeros_like((weights, jax.eval_shape(loss, weights, first)[1]))
        (gradient, sums), _ = lax.scan(add, zeros, batches)
    updates, moments = _OPTIMIZER.update(_spread(objective.mesh, gradient), state.moments)
    weights = optax.tree.add_scale(weights, -learning_rate, updates)
    student = state.student._replace(weights=weights)
    return _spread(objective.mesh, TrainState(student, moments)), sums, optax.tree.norm(gradient)


@jax.jit(static_argnames="objective")
def evaluate(objective: Objective, student: Student, batch: Batch) -> Sums:
    """The draft's loss and acceptance on packed rows.

    On a mesh, each device gathers the weights and takes rows of its own.
    """
    narrow = {n: w.astype(objective.dtype) if w.ndim > 1 else w for n, w in student.weights.items()}
    by_chunk = functools.partial(_by_chunk, objective)
    if objective.mesh is not None:
        rows = PartitionSpec(AXES["rows"])
        specs: Any = {"in_specs": (PartitionSpec(), rows), "out_specs": rows}
        by_chunk = jax.shard_map(by_chunk, mesh=objective.mesh, check_vma=False, **specs)
    return jax.tree.map(jnp.sum, by_chunk(student._replace(weights=narrow), batch))


def _by_chunk(objective: Objective, student: Student, batch: Batch) -> Sums:
    config, narrow = objective.config, student.weights
    decoder = Decoder(config, narrow)
    segments = ops.Segments(batch.segments, config.kv_heads, config.head_size, objective.dtype)
    stream, _ = decoder(batch.tokens, batch.positions, (segments,) * config.layers, objective.remat)
    head, columns = narrow[config.head_name], batch.top_tokens
    if student.shortlist is not None:
        head, columns = head[student.shortlist], _columns(student.shortlist, columns)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def score(chunk: tuple[Array, ...]) -> Sums:
        x, columns, top_logprobs, response = chunk
        return _score(objective, decoder.logits(x, response, head), columns, top_logprobs, response)

    chunks = tuple(map(_chunks, (stream[-1], columns, batch.top_logprobs, batch.response)))
    return lax.map(score, chunks)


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
    objective: Objective, logits: Array, columns: Array, top_logprobs: Array, response: Array
) -> Sums:
    """Compares the two over the target's top tokens, with all the others as one more outcome."""
    scaled = logits / (objective.temperature or 1)  # a greedy q would have no gradient
    picked = jnp.take_along_axis(scaled, columns, -1) - jax.nn.logsumexp(scaled, -1, keepdims=True)
    log_q = _with_rest(jnp.where(columns >= 0, picked, -jnp.inf))
    log_p = _with_rest(jnp.where(response[:, None], top_logprobs, 0))
    loss = losses.BY_NAME[objective.loss](log_p, log_q)
    greedy = objective.temperature == 0
    alpha = logits.argmax(-1) == columns[:, 0] if greedy else losses.acceptance(log_p, log_q)
    sums = (jnp.where(response, x, 0.0).sum() for x in (loss, alpha))
    return Sums(next(sums), next(sums), response.sum())


def _with_rest(logprobs: Array) -> Array:
    rest = jnp.maximum(1 - jnp.exp(logprobs).sum(-1, keepdims=True), _RESOLUTION)
    return jnp.concatenate([logprobs, jnp.log(rest)], -1)
