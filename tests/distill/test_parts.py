"""Training a part of a model, the choice of settings, and what a run reports."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

import specjax
from specjax.distill import Settings, step
from specjax.distill.budget import Budget
from specjax.distill.defaults import scaled_settings
from specjax.distill.loop import Loop
from specjax.distill.models import Models
from specjax.distill.objective import Objective
from specjax.distill.students import ModelStudent
from tests.distill.test_step import setup
from tests.support.training import metrics, train, weights

ADAPTERS = {"part": "adapters", "optimizer": "muon", "learning_rate": 0.01, "steps": 16}


def prepared(tiny, name, backend=None, **changes):
    target, settings = tiny("llama", backend) if backend else tiny("llama"), Settings(**changes)
    student = ModelStudent(tiny(name), target, settings)
    objective = Objective.of(student.description.config, target.placement, settings)
    return student, objective, student.initial_parameters(None), student.fixed_weights(None)


@pytest.mark.parametrize(
    ("name", "part", "changed"),
    [
        ("far", "adapters", lambda n, w: n.startswith("layers.") or w.ndim == 1),
        ("gpt2", "norms", lambda n, w: w.ndim == 1),
        ("far", "last-layers", lambda n, w: n.startswith(("layers.1.", "norm."))),
    ],
)
def test_a_part_alone_changes_and_its_draft_is_the_one_that_was_trained(tiny, name, part, changed):
    student, objective, parameters, fixed = prepared(tiny, name, "jax", part=part, loss="kl")
    whole, _, batch, _ = setup(tiny, name)
    state, losses = step.initial_state(parameters, objective), []
    for _ in range(3):
        batches = jax.tree.map(lambda x: x[None], batch)
        state, sums, _ = step.train_step(objective, state, batches, 3e-3, fixed)
        losses.append(float(sums.loss))
    draft, given = student.to_draft(state.student), student.draft
    for key in given.tensors():
        before = given.unpacked(key)
        assert (draft.unpacked(key) != before).any() == changed(key, before), key
    merged = ModelStudent(draft, student.target, Settings()).initial_parameters(None)
    loss = float(step.evaluate(objective, state.student, batch, fixed).loss)
    assert step.evaluate(whole, merged, batch).loss == pytest.approx(loss, rel=1e-4)
    assert loss < losses[-1] < losses[0]


def test_the_kernels_gradient_is_near_that_of_float32(tiny):
    def gradient(backend):
        _, objective, parameters, fixed = prepared(tiny, "far", backend, part="adapters")

        def loss(weights):
            return step.evaluate(objective, parameters._replace(weights=weights), batch, fixed).loss

        found = jax.jit(jax.grad(loss))(parameters.weights)
        return np.concatenate([np.ravel(x) for x in found.values()])

    batch = setup(tiny)[2]
    exact = gradient("jax")
    assert np.linalg.norm(gradient(None) - exact) < 0.2 * np.linalg.norm(exact)


@pytest.fixture(scope="module")
def adapted(folders, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapted")
    result = train(folders["llama"], folders["far"], out / "run", tensorboard=out, **ADAPTERS)
    return out / "run", result


def test_adapters_learn_and_resume_to_the_same_weights(folders, adapted, tmp_path, monkeypatch):
    def save_and_stop(self, save=Loop.save):
        save(self)
        raise KeyboardInterrupt

    whole, result = adapted
    assert result.alpha_after > result.alpha_before + 0.03
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "save", save_and_stop)
        train(folders["llama"], folders["far"], tmp_path, **ADAPTERS)
    left_out = dict.fromkeys(["part", "optimizer", "learning_rate", "held_out"])
    train(folders["llama"], folders["far"], tmp_path, **ADAPTERS | left_out)
    assert (weights(tmp_path), metrics(tmp_path)) == (weights(whole), metrics(whole))


def test_tensorboard_gets_each_figure_of_the_log(adapted):
    from tensorboardX.proto.event_pb2 import Event

    (path,), logged = adapted[0].parent.glob("events.*"), {}
    data = path.read_bytes()
    while data:  # a record is its length and a checksum, then its bytes and a checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    for line in metrics(adapted[0]):
        name = "alpha" if "alpha" in line else "held_out_alpha"
        assert logged[line["step"], name] == pytest.approx(line[name])


def test_a_run_that_records_no_part_was_of_the_whole_model(rerun, trained, tmp_path):
    out = shutil.copytree(trained[0], tmp_path / "run")
    record = json.loads((out / "run.json").read_text())
    del record["settings"]["part"]
    (out / "run.json").write_text(json.dumps(record))
    with pytest.raises(specjax.OptionError, match="part was 'all'"):
        rerun(out, part="adapters", steps=19)


def test_the_settings_follow_the_budget_unless_they_are_given_or_recorded(folders):
    def chosen(minutes, stored=(), **given):
        models = Models(folders["llama"], folders["far"], False, given, None)
        return scaled_settings(given, dict(stored), models, Budget(None, minutes))

    assert [chosen(minutes).held_out for minutes in (1e-5, 30)] == [8, 24]
    assert chosen(1e-5, held_out=5).held_out == 5
    assert chosen(30).part == "adapters"
    assert chosen(30, part="all").learning_rate < chosen(30).learning_rate
    assert [chosen(minutes).learning_rate for minutes in (1, 6, 24)] == [0.003, 0.003, 0.0015]
    assert chosen(30, learning_rate=3e-4) == Settings(learning_rate=3e-4)
    assert chosen(1e-5, {"held_out": 24, "learning_rate": 1e-4}) == Settings()


def test_a_draft_that_lacks_some_of_the_targets_tokens_is_trained_whole(folders):
    models = Models(folders["llama"], folders["far"], False, {}, None)
    models.draft = replace(models.draft, config=replace(models.draft.config, vocab_size=200))
    assert scaled_settings({}, {}, models, Budget(None, 30)).part == "all"


def test_a_folder_for_tensorboard_that_cannot_be_made_is_found_before_any_data(folders, tmp_path):
    (file := tmp_path / "file").touch()
    places = {"tensorboard": file / "log", "cache": tmp_path / "cache"}
    with pytest.raises(specjax.StorageError, match="file"):
        train(folders["llama"], folders["far"], tmp_path / "run", **places)
    assert not places["cache"].exists()


def test_a_named_target_is_quantised_and_the_draft_is_not(folders, tiny):
    models = Models(folders["llama"], folders["llama"], False, {"quantize": "int8"}, None)
    student = models.load(models.settings)
    assert (student.target.quantize, student.draft.quantize) == ("int8", None)
    with pytest.raises(specjax.OptionError, match="loaded already"):
        Models(tiny("llama"), folders["far"], False, {"quantize": "int8"}, None)
