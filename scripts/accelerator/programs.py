"""The programs that `generate` and `distill` run, lowered for devices that hold no arrays."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

import specjax
from accelerator import hlo, shapes, training
from specjax.decode.loop import NewRow
from specjax.distill import step
from specjax.distill.students.protocol import Parameters
from specjax.generation.batch import jitted_advance, jitted_refill
from specjax.generation.calibration import most_drafts
from specjax.generation.sizing import empty_batch
from specjax.mesh import AXES, row_specs, state_specs
from specjax.models import Pretrained
from specjax.models.loading import Storage
from specjax.ops import flash_segments, fused
from specjax.policies.costs import Costs
from specjax.policies.per_round import PerRoundPolicy


class Lowered(NamedTuple):
    program: jax.stages.Lowered
    caches: set[str]
    """The shapes that one device holds, as HLO writes them."""
    weights: set[str]
    options: dict


class Pair:
    """A target on one device or split over several, with a draft or a `block` drafter on each."""

    def __init__(
        self, names, devices, dtype, quantize, attention, layers=None, block=False
    ) -> None:
        self.device = devices[0]
        self.mesh = Mesh(np.array([devices]), ("data", "model")) if len(devices) > 1 else None
        self.target, self.draft = (
            self._model(
                name,
                Storage.choose(dtype, quantize, "jax", self.mesh, whole, "xla"),
                attention,
                layers,
            )
            for name, whole in zip(names, (False, True), strict=True)
        )
        if block:
            storage = Storage.choose(dtype, quantize, "jax", attention="xla")
            head = jax.eval_shape(lambda: shapes.random_block(names[0], storage, layers))
            held = {"placement": self.draft.placement, "attention": self.target.attention}
            self.draft = replace(self._placed(head), **held)
        self.drafter = specjax.draft.drafter(self.draft, self.target)

    def round(self, batch: int, capacity: int, k: int | None, tree: int = 0) -> Lowered:
        """Rounds of k drafts, or with None of "auto". Greedy and sampled are one program."""
        automatic, k = k is None, most_drafts(batch, "gpu", self.drafter) if k is None else k
        costs = Costs(*(np.ones(s, np.float32) for s in (2, 2, (k + 1, 2)))) if automatic else None
        drafter = self.drafter if k else None
        policy = costs and PerRoundPolicy.start(costs)
        if policy and tree:
            trees = policy.trees_for(tree, k)
            policy = policy.with_trees(trees, np.ones((len(trees), 2), np.float32))
        return self._rounds(drafter, batch, capacity, k, policy, tree)

    def opening(self, batch: int, capacity: int) -> Lowered:
        """The plain round that writes "auto"'s first token."""
        return self._rounds(self.drafter, batch, capacity, 0, None)

    def _rounds(self, drafter, batch, capacity, k, policy, tree=0) -> Lowered:
        state = self._state(drafter, batch, capacity, policy)
        options = specjax.Options(num_draft=k, tree=tree).for_rows(batch)
        options, rounds = self._placed((options, np.int32(1)))
        verifier = specjax.verify.verifier("block")
        program = jitted_advance.lower(self.target, drafter, verifier, options, state, rounds)
        return self._lowered(program, state)

    def prefill(self, batch: int, capacity: int) -> Lowered:
        state, row = self._state(self.drafter, batch, capacity, None), _new_row(capacity)
        program = jitted_refill.lower(self.target, self.drafter, state, self._placed(row))
        return self._lowered(program, state)

    def target_pass(self, batch: int, capacity: int, width: int) -> Lowered:
        state = self._state(None, batch, capacity, None)
        ids = self._placed(np.zeros((batch, width), np.int32))
        call = jax.jit(Pretrained.__call__, donate_argnums=3)
        return self._lowered(call.lower(self.target, ids, ids, state.cache), state)

    def train_step(self) -> Lowered:
        with jax.default_device(self.device):  # which decides the trainer's defaults
            objective, batch = training.defaults(self.draft.config, self.mesh)
        masters = {
            n: jax.ShapeDtypeStruct(w.shape, "float32") for n, w in self.draft.tensors().items()
        }
        state = step.state_shapes(Parameters(masters), objective)
        state = self._placed(state, self.mesh and state_specs(self.mesh, state))
        rows = jax.tree.map(lambda _: PartitionSpec(None, AXES["rows"]), batch)
        arguments = self._placed(batch, rows), self._placed(np.float32(0))
        passes = mock.patch.object(flash_segments, "_trial_failure", return_value=None)
        with jax.default_device(self.device), passes:  # as if cuDNN had passed its trial there
            program = step.train_step.lower(objective, state, *arguments)
        return Lowered(program, set(), set(), objective.placement.compiler_options())

    def _model(self, name, storage, attention, layers) -> Pretrained:
        """With the kernel that `load` would choose if its check passed."""
        model = jax.eval_shape(lambda: shapes.random_model(name, storage, layers))
        heads = storage.attention_shape(model.config, storage.dtype)
        kernel = attention or fused.DEFAULTS["gpu"]
        suits = kernel != "xla" and not fused.why_unsuited(kernel, heads, self.device)
        specs = storage.layout and storage.layout.all_specs(model.weights)
        weights = self._placed(model.weights, specs)
        return replace(model, weights=weights, attention=kernel if suits else None)

    def _state(self, drafter, batch, capacity, policy):
        row = _new_row(capacity)._replace(policy=policy)
        state = empty_batch.eval_shape(self.target, drafter, row, batch, capacity, 0)
        return self._placed(state, self.mesh and row_specs(self.mesh, state))

    def _placed(self, tree, specs=None):
        def place(x, spec):
            mesh = self.mesh
            sharding = NamedSharding(mesh, spec) if mesh else SingleDeviceSharding(self.device)
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.tree.map(place, tree, specs or jax.tree.map(lambda _: PartitionSpec(), tree))

    def _lowered(self, program, state) -> Lowered:
        def names(tree, rank):
            arrays = (x for x in jax.tree.leaves(tree) if x.ndim == rank)
            return {hlo.shape_name(x.dtype, x.sharding.shard_shape(x.shape)) for x in arrays}

        caches, weights = names((state.cache, state.draft), 4), names((self.target, self.draft), 2)
        options = self.target.placement.compiler_options(self.target, self.draft)
        return Lowered(program, caches, weights, options)


def _new_row(capacity: int) -> NewRow:
    key, tokens, zero = np.zeros(2, np.uint32), np.zeros(capacity, np.int32), np.int32(0)
    return NewRow(zero, key, tokens, zero, zero, None, None, np.False_, np.True_, np.True_)
