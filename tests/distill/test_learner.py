import jax
import numpy as np
import pytest

import specjax
from specjax.distill import Learner
from tests.support.training import PROMPTS

SMALL = {"sequence_length": 160, "batch_size": 1, "learning_rate": 2e-3}


@pytest.fixture(scope="module")
def rollouts(tiny):
    options = {"draft": tiny("near"), "num_draft": 4, "batch_size": 3, "max_new_tokens": 24}
    outs = specjax.generate_batch(
        tiny("llama"), PROMPTS[:8], n=2, temperature=1.0, seed=0, **options
    )
    return PROMPTS[:8], outs


def leaves(learner):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(learner.draft)]


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("far", {}),
        pytest.param("head", {}, marks=pytest.mark.real),
        pytest.param("dspark", {}, marks=pytest.mark.real),
        pytest.param("far", {"mesh": "data=2,model=4"}, marks=pytest.mark.real),
    ],
)
def test_it_learns_and_a_restored_one_goes_on_alike(tiny, rollouts, tmp_path, name, held):
    target, small = tiny("llama", **held), SMALL | ({"batch_size": 2} if held else {})
    learner, other = (Learner(target, tiny(name, **held), **small) for _ in range(2))
    updates = [learner.update(target, *rollouts) for _ in range(6)]
    assert updates[0].tokens == sum(len(out.tokens) for out in rollouts[1])
    assert updates[-1].alpha > updates[0].alpha + 0.03
    learner.save(tmp_path / "learner.safetensors")
    other.restore(tmp_path / "learner.safetensors")
    assert learner.update(target, *rollouts) == other.update(target, *rollouts)
    for ours, theirs in zip(leaves(learner), leaves(other), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.real
def test_it_follows_a_target_that_has_drifted_and_compiles_only_once(tiny, compilations):
    drifted = tiny("llama").with_weights(tiny("far").named_weights())
    learner, alphas = Learner(tiny("llama"), tiny("near"), **SMALL), []
    options = {"n": 2, "temperature": 1.0, "max_new_tokens": 24, "num_draft": 4}
    for seed in range(12):
        compilations.clear()
        outs = specjax.generate_batch(
            drifted, PROMPTS[:8], draft=learner.draft, seed=seed, **options
        )
        alphas.append(np.mean([out.stats.alpha for out in outs if out.stats.judged]))
        learner.update(drifted, PROMPTS[:8], outs)
    assert alphas[-1] > alphas[0] + 0.05
    assert compilations == []


def test_bad_input_leaves_it_as_it_was(tiny, rollouts, tmp_path):
    learner = Learner(tiny("llama"), tiny("far"), **SMALL)
    with pytest.raises(specjax.ModelError, match="is for"):
        learner.update(tiny("gpt2"), *rollouts)
    with pytest.raises(specjax.PromptError, match="No completion has a token"):
        learner.update(tiny("llama"), ["Hi"], [""])
    Learner(tiny("llama"), tiny("near"), **SMALL).save(path := tmp_path / "state")
    with pytest.raises(specjax.StorageError, match="another draft"):
        learner.restore(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(specjax.StorageError, match="not a whole saved Learner"):
        learner.restore(path)
    assert learner.steps == 0


def test_a_setting_of_train_alone_is_refused(tiny):
    with pytest.raises(specjax.OptionError, match="held_out is a setting of train"):
        Learner(tiny("llama"), tiny("far"), held_out=4)
