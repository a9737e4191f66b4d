import jax
import numpy as np
import pytest

import specjax
from specjax.distill import Settings
from specjax.distill.data import responses
from specjax.distill.data.packing import pack
from specjax.distill.data.shard import Sample
from specjax.distill.loop import Loop
from specjax.distill.objective import Comparison, Objective
from specjax.distill.students import eagle
from specjax.models.heads.eagle import Network
from specjax.placement import Placement
from tests.support.heads import drafted_logprobs, write_head
from tests.support.hub import require
from tests.support.training import PROMPTS, train, weights

MANY = [f"{prompt} {i}" for prompt in PROMPTS for i in range(5)]
NEW = {"head": True, "vocab": 200, "unroll": 2, "top_logprobs": 259}
"""Runs with these share their programs. Fewer logprobs would overstate the acceptance."""


def setup(target, head, mesh=None, **how):
    """Two sequences in one row."""
    random, settings = np.random.default_rng(0), Settings(sequence_length=64, top_logprobs=8)
    made = [Sample(random.integers(256, size=size), 3) for size in (21, 30)]
    scored = responses.score(target, made, settings, head.config.features)
    objective = Objective(head.config, Placement.on(mesh), "kl", 1.0, unroll=3, **how)
    parameters = eagle.EagleStudent(head, target, settings).initial_parameters(None)
    return objective, parameters, pack([scored], 64), made


def test_each_unrolled_slot_is_the_decoders(tiny, tmp_path):
    window = {"sliding_window": 8, "layer_types": ["sliding_attention"]}
    target, head = tiny("llama"), specjax.load(write_head(tmp_path, layer=window, norm_output=True))
    objective, student, batch, made = setup(target, head)

    @jax.jit
    def logprobs(student, batch):
        network = Network(head.config, student.weights)
        slots = eagle.unroll(objective, network, student.frozen["embedding.weight"], batch)
        return [jax.nn.log_softmax(network.logits(x, batch.response))[0] for x in slots]

    found = logprobs(student, batch)
    for length in 2, 5, 25:
        expected = drafted_logprobs(target, head, made[1].tokens, length)
        trained = [found[slot][20 + length - 1 + slot] for slot in range(3)]
        np.testing.assert_allclose(trained, expected, atol=0.03)  # the features are bfloat16


def test_later_slots_weigh_less_and_count_only_rounds_that_begin_in_the_response(tiny, monkeypatch):
    def ones(*arguments):
        return Comparison(arguments[-1].response.sum(), *[1.0 * arguments[-1].response] * 2)

    monkeypatch.setattr(eagle, "compare", ones)
    objective, parameters, batch, _ = setup(tiny("llama"), tiny("head"))
    sums = jax.jit(eagle.EagleStudent.row_sums, static_argnums=0)(objective, parameters, batch)
    # The two responses have 45 tokens, and each loses its first to every further slot.
    np.testing.assert_allclose(sums.loss, np.average([45, 43, 41], weights=[1, 0.8, 0.64]), 1e-6)


def test_rounds_begin_after_a_miss_and_after_the_targets_own_token():
    drafted = np.array([[1, 1], [1, 1], [1, 1], [1, 0], [0, 0], [1, 1], [1, 1], [1, 1]], np.float32)
    found = eagle.chance_verified(drafted, np.array([0, 1, 1, 1, 1, 1, 1, 1], bool))
    assert found.tolist() == [[0, 0], [1, 0], [0, 1], [0, 0], [1, 0], [1, 0], [0, 1], [0, 0]]


@pytest.mark.real
def test_a_new_head_favours_a_copy_before_any_training():
    require(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    target = specjax.load(name)
    phrase = np.random.default_rng(0).integers(300, 4096, 20)
    design = eagle.EagleStudent.design(target.description, Settings())
    head = eagle.EagleStudent.new(design, target, seed=0)

    def rank(length):
        (logprobs,) = drafted_logprobs(target, head, [*phrase] * 2, length, 1)
        return (logprobs > logprobs[phrase[length % 20]]).sum()

    # By chance, one token in 400 is among the top ten.
    first, again = (sum(rank(start + n) < 10 for n in range(2, 19)) for start in (0, 20))
    assert first <= 1 and again >= 5


@pytest.mark.parametrize("temperature", [0.0, pytest.param(1.5, marks=pytest.mark.real)])
def test_a_new_head_learns_and_each_slot_is_as_in_decoding(folders, tiny, tmp_path, temperature):
    sizes = NEW | {"prompts": MANY, "held_out": 64 if temperature else 16, "steps": 60}
    sizes |= {"temperature": temperature, "learning_rate": 0.01, "epochs": 8}
    result = train(folders["llama"], None, tmp_path, **sizes)
    assert result.alpha_after > result.alpha_before + 0.1
    assert len(result.decoded_slots) == 2
    np.testing.assert_allclose(result.decoded_slots, result.held_out_slots, atol=0.05)
    assert train(folders["llama"], None, tmp_path, **sizes) == result
    with pytest.raises(specjax.ModelError, match="weights are other"):
        specjax.generate(tiny("near"), "Hi", draft=specjax.load(tmp_path))


@pytest.mark.real
def test_fine_tuning_gives_a_head_to_another_target(folders, tiny, tmp_path):
    start = write_head(tmp_path / "start", made_for=str(folders["llama"]))
    result = train(folders["near"], start, tmp_path / "tuned", loss="kl")
    assert result.held_out_alpha > result.held_out_alpha_start + 0.02
    assert specjax.generate(
        tiny("near"), "Hi", draft=specjax.load(tmp_path / "tuned")
    ).stats.drafted


@pytest.mark.real
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_an_interrupted_run_resumes_to_the_same_weights(folders, tmp_path, monkeypatch, kind):
    def save_and_stop(self, save=Loop.save):
        save(self)
        raise KeyboardInterrupt

    sizes = NEW | {"temperature": 1.5, "steps": 18, "head_type": kind}
    train(folders["llama"], None, tmp_path / "whole", **sizes)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "save", save_and_stop)
        train(folders["llama"], None, tmp_path / "broken", cache_limit=0, **sizes)
    train(folders["llama"], None, tmp_path / "broken", **sizes)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.parametrize(
    ("draft", "settings", "named"),
    [
        (None, {}, "--head"),
        (None, {"head": True, "data": "mix"}, "cannot write"),
        (None, {"head": True, "layers": 1}, "cannot be cut"),
        ("head", {"vocab": 9}, "keeps its tokens"),
        ("head", {"part": "norms"}, "trained whole"),
        ("near", {"head": True}, "not a head"),
        ("near", {"unroll": 2}, "is for a head"),
    ],
)
def test_what_a_head_cannot_honour_is_refused(folders, tmp_path, draft, settings, named):
    with pytest.raises(specjax.OptionError, match=named):
        train(folders["llama"], folders.get(draft), tmp_path, **settings)
