import json

import jax
import numpy as np
import pytest

from specjax.distill import step
from specjax.distill.data.packing import deal
from specjax.mesh import make_mesh, state_specs
from specjax.placement import Placement
from tests.distill.test_step import setup, totals
from tests.scale.test_sharding import MIXED, SLOW, bytes_on_a_device
from tests.support.training import train


def two_steps(tiny, mesh):
    objective, student, batch, _ = setup(tiny, mesh=mesh)
    state = step.start(Placement.on(mesh).put(student, mesh and state_specs(mesh, student)), mesh)
    batches, seen = deal(mesh, jax.tree.map(lambda x: x[None], batch)), []
    for _ in range(2):
        state, sums, norm = step.train_step(objective, state, batches, 1e-3)
        seen += [*totals(sums), norm]
    return np.array(seen), bytes_on_a_device(state)


@pytest.mark.parametrize("mesh", [MIXED, *SLOW])
def test_the_loss_is_that_of_one_device_in_a_share_of_the_memory(tiny, mesh):
    (expected, whole), (found, share) = two_steps(tiny, None), two_steps(tiny, make_mesh(mesh))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert share == pytest.approx(whole / make_mesh(mesh).size, rel=0.01)


@pytest.mark.real
@pytest.mark.long
def test_a_run_moves_from_layout_to_layout(folders, tmp_path):
    def losses(name, *meshes):
        for steps, mesh in enumerate(meshes, 1):
            settings = {"steps": 2 * steps, "batch_size": 2, "data": "mix", "vocab": 200}
            train(folders["llama"], folders["far"], tmp_path / name, mesh=mesh, **settings)
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        return [record["loss"] for record in map(json.loads, lines) if "loss" in record]

    moved = losses("moved", MIXED, None, "model=2")
    assert len(moved) == 6
    np.testing.assert_allclose(moved, losses("still", None, None, None), rtol=2e-3)


@pytest.mark.real
def test_a_head_trains_as_on_one_device(folders, tmp_path):
    whole, spread = (
        train(
            folders["llama"], None, tmp_path / str(n), head=True, mesh=mesh, steps=3, batch_size=2
        )
        for n, mesh in enumerate([None, MIXED])
    )
    np.testing.assert_allclose(spread.held_out_slots, whole.held_out_slots, atol=2e-3)
    assert spread.alpha_after == pytest.approx(whole.alpha_after, abs=2e-3)
