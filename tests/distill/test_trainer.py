import shutil

import jax
import numpy as np
import pytest

import specjax
from specjax.distill import Settings, surgery
from specjax.distill.budget import Budget
from specjax.distill.data.shard import Sample, Scores
from specjax.distill.store import Export, Store
from specjax.distill.students import ModelStudent
from specjax.generation.completion import total
from tests.support import checkpoints
from tests.support.training import PROMPTS, metrics, train, weights


def steps_logged(out):
    return [line["step"] for line in metrics(out) if "loss" in line]


def test_training_raises_the_acceptance_and_reports_it(trained):
    out, result = trained
    assert result.alpha_after > result.alpha_before + 0.05
    assert steps_logged(out) == list(range(1, 19))
    assert result.held_out_alpha == max(m.get("held_out_alpha", 0) for m in metrics(out))
    assert f"| After | {result.alpha_after:.3f} |" in (out / "README.md").read_text()
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert len(list((out / "training/responses").iterdir())) <= 1


def test_the_rate_warms_up_and_falls_with_the_budget(trained):
    rates = [line["learning_rate"] for line in metrics(trained[0]) if "loss" in line]
    expected = [2e-3 * min((i + 1) / 10, (1 - i / 18) / 0.6) for i in range(18)]
    np.testing.assert_allclose(rates, expected)


def test_minutes_keep_time_for_the_last_measurement():
    budget = Budget(None, minutes=2.0, reserve=20.0)
    assert [budget.progress(5, 30.0, spent) for spent in (70.0, 100.0, 500.0)] == [0.5, 1, 1]
    assert budget.progress(0, 0.0, 500.0) == 0  # so that even the smallest budget takes a step


def test_a_draft_that_only_gets_worse_is_exported_as_it_was(folders, rerun, tmp_path):
    result = rerun(tmp_path, draft="near", data="draft", steps=2, learning_rate=1.0)
    assert (result.steps, result.best_step) == (2, 0)
    assert weights(tmp_path) == weights(folders["near"])
    assert "keep that one" in (card := (tmp_path / "README.md").read_text())
    assert "--draft" not in card


def test_a_cut_and_trimmed_drafts_acceptance_in_training_is_the_decoders(tiny, tmp_path):
    """The first layer of both models does nothing, so it is the one to cut."""

    def silence(tensors):
        for name in "self_attn.o_proj", "mlp.down_proj":
            tensors[f"model.layers.0.{name}.weight"][:] = 0

    for name, noise in ("target", 0.0), ("draft", 0.08):
        checkpoints.edit_tensors(checkpoints.write_llama(tmp_path / name, noise=noise), silence)
    many = [f"{prompt} {i}" for prompt in PROMPTS for i in range(5)]
    sizes = {"prompts": many, "held_out": 64, "steps": 3, "learning_rate": 1e-4, "cache_limit": 0}
    sizes |= {"temperature": 0.7, "layers": 1, "vocab": 150}
    result = train(tmp_path / "target", tmp_path / "draft", tmp_path / "run", **sizes)
    assert 0.5 < result.held_out_alpha < 0.95
    draft = specjax.load(tmp_path / "run")
    chats = [[{"role": "user", "content": prompt}] for prompt in many[:64]]
    options = {"temperature": 0.7, "max_new_tokens": 24, "num_draft": 3, "seed": 0}
    outs = specjax.generate_batch(specjax.load(tmp_path / "target"), chats, draft=draft, **options)
    decoded = total(out.stats for out in outs).alpha
    assert [result.alpha_after, result.held_out_alpha] == pytest.approx([decoded] * 2, abs=0.03)

    assert (draft.config.layers, draft.vocab_size, len(draft.shortlist.tokens)) == (1, 259, 150)
    again = ModelStudent(draft, tiny("llama"), Settings()).initial_parameters(None)
    assert again.shortlist.tolist() == draft.shortlist.tokens.tolist()


def test_the_shortlist_has_the_likeliest_tokens_and_the_end_token(tiny):
    scores = Scores(np.array([[7, 9, 8]]), np.log([[0.6, 0.3, 0.1]]))
    samples = [Sample(np.array([1, 1, 1, 7]), 3, scores)]
    assert surgery.choose_tokens(samples, 3, tiny("llama").description).tolist() == [7, 9, 256]


def test_the_same_call_again_changes_nothing(rerun, trained, copy):
    assert rerun(copy) == trained[1]
    assert metrics(copy) == metrics(trained[0])


@pytest.mark.parametrize("budget", ["steps", "minutes"])
def test_a_larger_budget_extends_the_run(rerun, trained, copy, budget):
    more = (
        {"steps": 20} if budget == "steps" else {"steps": None, "minutes": trained[1].seconds / 59}
    )
    result = rerun(copy, **more)
    assert result.seconds > trained[1].seconds
    assert result.steps == 20 if budget == "steps" else result.steps >= 18
    assert steps_logged(copy) == list(range(1, result.steps + 1))


@pytest.mark.parametrize(
    ("draft", "changes", "name"),
    [
        ("far", {"loss": "tv"}, "loss"),
        ("far", {"prompts": PROMPTS[1:]}, "prompts"),
        ("near", {}, "draft"),
    ],
)
def test_other_settings_are_refused_by_name(rerun, trained, copy, draft, changes, name):
    with pytest.raises(specjax.OptionError, match=f"other settings: {name} was"):
        rerun(copy, draft, **changes)
    assert weights(copy) == weights(trained[0])


def test_a_run_without_its_checkpoint_is_not_started_over(rerun, trained, copy):
    shutil.rmtree(copy / "training")
    with pytest.raises(specjax.StorageError, match="cannot be extended"):
        rerun(copy, steps=20)
    assert metrics(copy) == metrics(trained[0])


def test_a_folder_of_something_else_is_left_alone(folders, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(specjax.StorageError, match="not a run's"):
        train(folders["llama"], folders["far"], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    "changes",
    [
        {"loss": "mse"},
        {"data": "web"},
        {"part": "half"},
        {"optimizer": "sgd"},
        {"quantize": "int2"},
        {"tensorboard": 3},
        {"temperature": -1},
        {"learning_rate": float("nan")},
        {"layers": 3},
        {"vocab": 1000},
        {"steps": 0},
        {"minutes": 5},
        {"sequence_length": 4096},
        {"cache_limit": -1},
        {"rate": 1},
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(folders, tmp_path, changes):
    with pytest.raises(specjax.OptionError, match=next(iter(changes))):
        train(folders["llama"], folders["far"], tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_embeddings_grow_to_the_targets_added_tokens(tiny, tmp_path):
    folder = checkpoints.write_llama(tmp_path / "target", vocab=262)
    checkpoints.write_tokenizer(folder, added=["</s>", "<s>", "<a>", "<b>", "<c>", "<d>"])
    target, given = specjax.load(folder), tiny("gpt2")
    student = ModelStudent(given, target, Settings())
    store = Store(tmp_path / "run", tmp_path, 0, target.placement)
    store.export(student, student.initial_parameters(None), Export(0, 0.5))
    draft = specjax.load(store.path)
    assert (draft.vocab_size, draft.tokenizer.encode("<d>")) == (262, [261])
    for name in given.tensors():
        before, after = given.unpacked(name), draft.unpacked(name)
        np.testing.assert_array_equal(after[: len(before)], before)
    mean = given.unpacked("embedding.weight").mean(0)
    np.testing.assert_allclose(draft.unpacked("embedding.weight")[-1], mean, atol=1e-6)


def test_a_draft_on_a_mesh_is_taken_off_it_unchanged(tiny):
    student = ModelStudent(tiny("far", mesh="model=2"), tiny("llama", "jax"), Settings())
    assert student.draft.mesh is None
    assert jax.tree.all(
        jax.tree.map(np.array_equal, student.draft.weights, tiny("far", "jax").weights)
    )


def test_a_model_is_the_same_on_every_backend(tiny, any_backend):
    ours, plain = tiny("llama", any_backend), tiny("llama", "jax")
    assert ModelStudent.fingerprint(ours) == ModelStudent.fingerprint(plain)
