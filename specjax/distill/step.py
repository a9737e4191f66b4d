"""One update of the draft, as a pure function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from specjax import ops
from specjax.distill.data.packing import Batch
from specjax.distill.scoring import Objective, Sums, mark
from specjax.distill.student import Student
from specjax.distill.unrolling import head_sums
from specjax.mesh import AXES, shardings, state_specs
from specjax.models.decoder import Decoder
from specjax.models.heads.eagle import EagleConfig

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b1=0.9, b2=0.95))


class TrainState(NamedTuple):
    student: Student
    moments: Any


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
    sums = head_sums if isinstance(objective.config, EagleConfig) else _model_sums
    by_row = functools.partial(sums, objective)
    if objective.mesh is not None:
        rows = PartitionSpec(AXES["rows"])
        specs: Any = {"in_specs": (PartitionSpec(), rows), "out_specs": rows}
        by_row = jax.shard_map(by_row, mesh=objective.mesh, check_vma=False, **specs)
    return jax.tree.map(lambda x: x.sum(0), by_row(student._replace(weights=narrow), batch))


def _model_sums(objective: Objective, student: Student, batch: Batch) -> Sums:
    config, kept = objective.config, student.shortlist
    decoder, head = Decoder(config, student.weights), student.weights[config.head_name]
    segments = ops.Segments(batch.segments, config.kv_heads, config.head_size, objective.dtype)
    stream, _ = decoder(batch.tokens, batch.positions, (segments,) * config.layers, objective.remat)
    logits = functools.partial(decoder.logits, head=head if kept is None else head[kept])
    loss, alpha, _ = (x.sum(1) for x in mark(objective, logits, stream[-1], kept, batch))
    tokens = batch.response.sum(1)
    return Sums(loss, tokens, alpha[:, None], tokens[:, None].astype(jnp.float32))
