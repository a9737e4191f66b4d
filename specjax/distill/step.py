"""One update of the draft, as a pure function, and where its arrays lie on a mesh.

On a mesh, each device holds a share of the weights and of the optimiser's moments. For a pass it
gathers the weights, and takes rows of its own.
"""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from specjax.distill.data.packing import Batch
from specjax.distill.objective import Objective, Sums
from specjax.distill.optimizers import OPTIMIZERS
from specjax.distill.stacks import is_matrix
from specjax.distill.students import student_type
from specjax.distill.students.protocol import Parameters
from specjax.mesh import AXES, shardings, state_specs
from specjax.placement import Placement

Fixed = dict[str, PyTree] | None
"""The weights that the student makes again at each start, so that no checkpoint holds them."""


class TrainState(NamedTuple):
    """The arrays of a run. The names of the fields are those in stored checkpoints."""

    student: Parameters
    moments: optax.OptState


def initial_state(parameters: Parameters, objective: Objective) -> TrainState:
    """The state before the first step. Each device is sent only its share of the parameters."""
    placement = objective.placement
    specs = placement.mesh and state_specs(placement.mesh, parameters)
    return _with_moments(placement.put(parameters, specs), placement, objective.optimizer)


def state_shapes(parameters: Parameters, objective: Objective) -> TrainState:
    """The shapes and the shardings of the arrays that `initial_state` would make."""
    placement, optimizer = objective.placement, OPTIMIZERS[objective.optimizer]
    state = TrainState(parameters, jax.eval_shape(optimizer.init, parameters.weights))
    if mesh := placement.mesh:
        places = shardings(mesh, state_specs(mesh, state))
    else:
        places = jax.tree.map(lambda _: jax.sharding.SingleDeviceSharding(placement.device), state)
    return jax.tree.map(
        lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), state, places
    )


def put_batch(batch: Batch, placement: Placement) -> Batch:
    """Gives each device its rows. Empty rows, which count for nothing, make the shares equal."""
    axis = batch.tokens.ndim - 2
    if extra := -batch.tokens.shape[axis] % placement.ways("rows"):
        ends = [batch.tokens.shape[axis]] * extra
        batch = jax.tree.map(lambda x: np.insert(x, ends, 0, axis), batch)
    rows = PartitionSpec(*[None] * axis, AXES["rows"])
    return placement.put(batch, jax.tree.map(lambda _: rows, batch))


@jax.jit(static_argnames="objective", donate_argnames="state")
def train_step(
    objective: Objective,
    state: TrainState,
    batches: Batch,
    learning_rate: Float[Array, ""],
    fixed: Fixed = None,
) -> tuple[TrainState, Sums, Float[Array, ""]]:
    """One update on the mean loss of `batches`, whose leading axis is accumulated over.

    Returns the new state, the sums, and the gradient's norm before clipping.
    """
    weights, tokens = state.student.weights, batches.response.sum()
    shard = functools.partial(_sharded, objective.placement)

    def loss(weights: PyTree, batch: Batch) -> tuple[Array, Sums]:
        sums = evaluate(objective, state.student._replace(weights=weights), batch, fixed)
        return sums.loss / tokens, sums

    def add(total: PyTree, batch: Batch) -> tuple[PyTree, None]:
        return shard(optax.tree.add(total, jax.grad(loss, has_aux=True)(weights, batch))), None

    first = jax.tree.map(lambda x: x[0], batches)
    if len(batches.tokens) == 1:
        gradient, sums = jax.grad(loss, has_aux=True)(weights, first)
    else:
        zeros = optax.tree.zeros_like((weights, jax.eval_shape(loss, weights, first)[1]))
        (gradient, sums), _ = jax.lax.scan(add, zeros, batches)
    updates, moments = OPTIMIZERS[objective.optimizer].update(shard(gradient), state.moments)
    relative = student_type(objective.config).relative_rate
    updates = {name: relative(name, update) * update for name, update in updates.items()}
    updated = state.student._replace(weights=optax.tree.add_scale(weights, -learning_rate, updates))
    return shard(TrainState(updated, moments)), sums, optax.tree.norm(gradient)


def train_step_on(placement: Placement) -> jax.stages.Wrapped:
    """`train_step` with a platform's compiler options, which only an outermost call may have.

    They are the same for all weights, since a copy of a matrix costs little beside a whole batch.
    """
    options = placement.compiler_options()
    return _with_options(tuple(options.items())) if options else train_step


@functools.cache
def _with_options(options: tuple[tuple[str, Any], ...]) -> jax.stages.Wrapped:
    how: dict[str, Any] = {"static_argnames": "objective", "donate_argnames": "state"}
    return jax.jit(inspect.unwrap(train_step), compiler_options=dict(options), **how)


@jax.jit(static_argnames="objective")
def evaluate(
    objective: Objective, parameters: Parameters, batch: Batch, fixed: Fixed = None
) -> Sums:
    """The draft's loss and acceptance, summed over packed rows."""
    weights, placement = parameters.weights, objective.placement
    narrow = {n: w.astype(objective.dtype) if is_matrix(n, w) else w for n, w in weights.items()}
    parameters = parameters._replace(
        weights=narrow, frozen=(parameters.frozen or {}) | (fixed or {})
    )
    by_row = functools.partial(student_type(objective.config).row_sums, objective)
    sums = placement.map_rows(by_row, parameters, batch, axis="rows")
    return jax.tree.map(lambda x: x.sum(0), sums)


@jax.jit(static_argnames=("placement", "optimizer"), donate_argnames="parameters")
def _with_moments(parameters: Parameters, placement: Placement, optimizer: str) -> TrainState:
    moments = OPTIMIZERS[optimizer].init(parameters.weights)
    return _sharded(placement, TrainState(parameters, moments))


def _sharded(placement: Placement, tree: PyTree) -> PyTree:
    """Inside `jax.jit`: keeps a share of each array on each device."""
    if (mesh := placement.mesh) is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, shardings(mesh, state_specs(mesh, tree)))
