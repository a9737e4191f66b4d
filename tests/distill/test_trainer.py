import json
import shutil

import numpy as np
import pytest

import specjax
from specjax.distill import surgery
from specjax.distill.data.shard import Sample
from specjax.distill.student import fingerprint
from tests.support import checkpoints
from tests.support.rollout import logits_of
from tests.support.training import PROMPTS, train, weights


@pytest.fixture(scope="module")
def trained(folders, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "trained"
    return out, train(folders["llama"], folders["far"], out)


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_training_raises_the_acceptance_and_reports_it(trained):
    out, result = trained
    assert result.alpha_after > result.alpha_before + 0.05
    assert [m["step"] for m in metrics(out) if "loss" in m] == list(range(1, 33))
    assert result.held_out_alpha == max(m.get("held_out_alpha", 0) for m in metrics(out))
    assert f"| After | {result.alpha_after:.3f} |" in (out / "README.md").read_text()
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "changes",
    [
        {"temperature": 0.7, "vocab": 150},
        pytest.param({"temperature": 0, "data": "draft"}, marks=pytest.mark.real),
    ],
)
def test_acceptance_in_training_is_the_decoders(folders, tmp_path, changes):
    many = [f"{prompt} {i}" for prompt in PROMPTS for i in range(5)]
    sizes = {"prompts": many, "held_out": 64, "steps": 3, "learning_rate": 1e-4}
    result = train(folders["llama"], folders["near"], tmp_path, **sizes, **changes)
    assert 0.3 < result.held_out_alpha < 0.95
    assert result.alpha_after == pytest.approx(result.held_out_alpha, abs=0.03)


def test_the_same_call_again_changes_nothing(folders, trained, copy):
    assert train(folders["llama"], folders["far"], copy) == trained[1]
    assert metrics(copy) == metrics(trained[0])


@pytest.mark.parametrize("budget", ["steps", "minutes"])
def test_a_larger_budget_extends_the_run(folders, trained, copy, budget):
    more = (
        {"steps": 40} if budget == "steps" else {"steps": None, "minutes": trained[1].seconds / 59}
    )
    result = train(folders["llama"], folders["far"], copy, **more)
    assert result.seconds > trained[1].seconds
    assert result.steps == 40 if budget == "steps" else result.steps >= 32
    assert [m["step"] for m in metrics(copy) if "loss" in m] == list(range(1, result.steps + 1))


@pytest.mark.parametrize(
    ("draft", "changes", "name"),
    [
        ("far", {"loss": "tv"}, "loss"),
        ("far", {"prompts": PROMPTS[1:]}, "prompts"),
        ("near", {}, "draft"),
    ],
)
def test_other_settings_are_refused_by_name(folders, trained, copy, draft, changes, name):
    with pytest.raises(specjax.OptionError, match=f"other settings: {name} was"):
        train(folders["llama"], folders[draft], copy, **changes)
    assert weights(copy) == weights(trained[0])


def test_a_run_without_its_checkpoint_is_not_started_over(folders, trained, copy):
    shutil.rmtree(copy / "training")
    with pytest.raises(specjax.StorageError, match="cannot be extended"):
        train(folders["llama"], folders["far"], copy, steps=40)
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


def test_a_draft_cut_from_the_target_and_trimmed_decodes_exactly(tiny, tmp_path):
    target = tiny("llama")
    train(target, target, tmp_path, layers=1, vocab=100, steps=3, prompts=None, cache_limit=0)
    draft = specjax.load(tmp_path, quantize="int8")
    assert (draft.config.layers, draft.vocab_size, len(draft.shortlist.tokens)) == (1, 259, 100)
    assert np.isfinite(logits_of(draft, [1, 2])).all()
    out = specjax.generate(target, "Hi", draft=draft, stop_tokens=[])
    assert out.tokens == specjax.generate(target, "Hi", stop_tokens=[]).tokens
    assert set(out.tokens) - set(draft.shortlist.tokens.tolist())
    train(target, tmp_path, again := tmp_path / "again", steps=1)
    assert (again / "draft_vocab.json").read_text() == (tmp_path / "draft_vocab.json").read_text()


@pytest.mark.parametrize("idle", [0, 1])
def test_the_layer_that_does_nothing_is_the_one_cut(tmp_path, idle):
    def silence(tensors):
        for name in "self_attn.o_proj", "mlp.down_proj":
            tensors[f"model.layers.{idle}.{name}.weight"][:] = 0

    checkpoints.edit_tensors(checkpoints.write_llama(tmp_path), silence)
    model = specjax.load(tmp_path)
    tokens = np.array([1, 2, *specjax.generate(model, [1, 2], max_new_tokens=40).tokens])
    cut = surgery.select_layers(model, surgery.choose_layers(model, 1, [Sample(tokens, 2)]))
    np.testing.assert_allclose(logits_of(cut, tokens), logits_of(model, tokens), atol=1e-5)


@pytest.mark.real
def test_embeddings_grow_to_the_targets_added_tokens(tiny, folders, tmp_path):
    target = checkpoints.write_llama(tmp_path / "target", vocab=262)
    checkpoints.write_tokenizer(target, added=["</s>", "<s>", "<a>", "<b>", "<c>", "<d>"])
    train(target, folders["gpt2"], tmp_path / "run", steps=1, learning_rate=1e-9)
    draft = specjax.load(tmp_path / "run")
    assert (draft.vocab_size, draft.tokenizer.encode("<d>")) == (262, [261])
    before, after = (logits_of(model, [5, 6, 7])[:, :259] for model in (tiny("gpt2"), draft))
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_a_model_is_the_same_on_every_backend(tiny, any_backend):
    assert fingerprint(tiny("llama", any_backend)) == fingerprint(tiny("llama", "jax"))
