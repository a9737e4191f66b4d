import numpy as np
import pytest

import specjax
from tests.distill.test_step import update
from tests.scale.test_sharding import MIXED, bytes_on_a_device
from tests.support.training import metrics, train


def test_the_loss_is_that_of_one_device_in_a_share_of_the_memory(tiny):
    """Training treats the two axes of a mesh alike, so one shape of mesh stands for all."""
    (whole, expected), (shared, found) = update(tiny), update(tiny, mesh=MIXED)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert bytes_on_a_device(shared) == pytest.approx(bytes_on_a_device(whole) / 8, rel=0.01)


@pytest.mark.real
@pytest.mark.long
def test_a_run_moves_from_layout_to_layout(folders, tmp_path):
    def losses(name, *meshes):
        for steps, mesh in enumerate(meshes, 1):
            settings = {"steps": 2 * steps, "batch_size": 2, "data": "mix", "vocab": 200}
            train(folders["llama"], folders["far"], tmp_path / name, mesh=mesh, **settings)
        return [line["loss"] for line in metrics(tmp_path / name) if "loss" in line]

    moved = losses("moved", MIXED, None, "model=2")
    assert len(moved) == 6
    np.testing.assert_allclose(moved, losses("still", None, None, None), rtol=2e-3)


@pytest.mark.real
def test_adapters_train_with_muon_on_speculated_data_as_on_one_device(folders, tmp_path):
    settings = {"part": "adapters", "optimizer": "muon", "speculate": True, "batch_size": 2}
    target, losses = specjax.load(folders["llama"], backend="jax"), []
    for name, given, mesh in ("one", target, None), ("spread", folders["llama"], MIXED):
        train(given, folders["far"], tmp_path / name, mesh=mesh, steps=3, **settings)
        losses.append([line["loss"] for line in metrics(tmp_path / name) if "loss" in line])
    np.testing.assert_allclose(*losses, rtol=2e-3)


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
