"""Training DFlash and DSpark."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import specjax
from specjax.distill import Settings
from specjax.distill.data import responses
from specjax.distill.data.packing import pack
from specjax.distill.data.recording import Recorder
from specjax.distill.data.shard import Sample
from specjax.distill.objective import Objective
from specjax.distill.students.anchors import Blocks, Slots
from specjax.distill.students.bigrams import markov_from_counts
from specjax.distill.students.block import BlockStudent
from specjax.distill.students.block_loss import Drafting
from specjax.placement import Placement
from tests.distill.test_head import MANY
from tests.support.blocks import BLOCK, write_block
from tests.support.heads import forced_drafts
from tests.support.hub import require
from tests.support.training import train

NEW = {"vocab": 200, "unroll": 3, "top_logprobs": 259, "anchors": 40}
CAUSAL = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8, "use_sliding_window": True}


def setup(target, head, mesh=None, **how):
    """Two sequences in one row, with draws."""
    random, settings = np.random.default_rng(0), Settings(sequence_length=64, top_logprobs=259)
    made = [Sample(random.integers(256, size=size), 3) for size in (21, 30)]
    scored = responses.score(target, made, settings, head.config.features)
    sizes = {"unroll": head.config.drafts, "anchors": 14}
    objective = Objective(head.config, Placement.on(mesh), "dspark", 1.0, **sizes, **how)
    student = BlockStudent(head, target, settings)
    parameters = student.initial_parameters(None)
    parameters = parameters._replace(frozen=student.fixed_weights(parameters.shortlist))
    batch = pack([scored], 64)._replace(draws=random.random((1, 64), np.float32))
    return objective, parameters, batch, scored


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("dspark", {"trimmed": True}),
        pytest.param("dflash", {"layer": CAUSAL}, marks=pytest.mark.real),
    ],
)
def test_the_loss_is_the_papers_on_the_decoders_own_drafts(tiny, tmp_path, method, flags):
    """The last block runs past the end of the first sequence."""
    target, head = tiny("llama", "jax"), specjax.load(write_block(tmp_path, method, **flags))
    objective, parameters, batch, scored = setup(target, head)
    anchors, drafts = [(1, 2), (1, 17), (0, 5), (0, 18)], head.config.drafts
    places = np.array([[20 * sample + place for sample, place in anchors]])

    @jax.jit
    def judged(parameters, batch):
        return Drafting.of(objective, parameters, batch).judge(Blocks.of(places, [BLOCK] * 4))

    found, loss, weight = judged(parameters, batch), 0, 0
    for number, (sample, place) in enumerate(anchors):
        tokens, start, scores, _ = scored[sample]
        made = forced_drafts(target, head, np.resize(tokens, 40), place + 1, drafts)
        for slot in range(min(drafts, len(tokens) - 1 - place)):
            at, p, q = place + slot + 1 - start, np.zeros(259), np.zeros(259)
            p[scores.tokens[at]], q[head.tokens] = (
                np.exp([*scores.logprobs[at]]),
                np.exp(made.probs[slot]),
            )
            alpha, kept = np.minimum(p, q).sum(), p[head.tokens]
            assert found.alpha[0, number * drafts + slot] == pytest.approx(alpha, abs=0.01)
            own = 0.1 * (kept * (np.log(kept / kept.sum()) - made.probs[slot])).sum()
            own += 0.9 * np.abs(p - q).sum()
            if sure := method == "dspark" and made.confidence[slot]:
                own -= alpha * np.log(sure) + (1 - alpha) * np.log(1 - sure)
            loss, weight = loss + np.exp(-slot / 4) * own, weight + np.exp(-slot / 4)
    np.testing.assert_allclose([found.loss, found.weight], [loss, weight], rtol=0.005)


def test_anchors_are_drawn_from_the_responses_and_causal_blocks_may_be_short(tiny, tmp_path):
    objective, _, batch, _ = setup(tiny("llama", "jax"), tiny("dspark"))
    causal = specjax.load(write_block(tmp_path, layer=CAUSAL)).config
    whole, short = (Blocks.drawn(config, batch, 14) for config in (objective.config, causal))
    assert batch.response[0, whole.anchors[0]].all()
    assert (np.bincount(whole.block) == BLOCK).all()
    assert np.bincount(short.block).tolist() == [BLOCK] * 4 + [2] * 10
    again = Blocks.drawn(causal, batch._replace(draws=1 - batch.draws), 14)
    assert not set(again.anchors[0].tolist()) & set(whole.anchors[0].tolist())
    every = Slots.of(objective.config, Blocks.drawn(objective.config, batch, 99), batch, BLOCK)
    # The two responses have 45 tokens, and each loses its first to every further slot.
    assert np.bincount(every.slot, every.counted[0]).tolist() == [45, 43, 41, 39]


def test_writing_keeps_the_states_that_scoring_would_give(tiny, isa):
    target, settings = tiny("llama", isa), Settings(shard_size=4, max_new_tokens=9, top_logprobs=8)
    prompts = [np.array([*range(40), *end], np.int32) for end in ([1], [2, 3], [], [1], [9] * 30)]
    options = {"draft": Recorder((0, 2), 48), "num_draft": 0, "seed": 0, "top_logprobs": 8}
    written = responses.respond(target, prompts, settings, **options)
    again = responses.score(target, [s._replace(features=None) for s in written], settings, (0, 2))
    for ours, theirs in zip(written, again, strict=True):
        np.testing.assert_array_equal(ours.features, theirs.features)


def test_a_markov_head_from_counts_knows_what_follows_what():
    kept, text = np.array([2, 4, 6, 8, 9]), np.array([2, 6, 4, 7, 8] * 50)
    first, second = markov_from_counts([Sample(text, 1)], kept, rank=5)
    # 9 never came, so it gets the commonest tokens, and 7 is among all the others.
    assert kept[(first @ second.T).argmax(-1)][[0, 2, 3, 5]].tolist() == [6, 4, 2, 8]
    assert (first @ second.T)[4].argmin() == 4


@pytest.mark.parametrize("text", [[2, 6, 2, 6], [300, 301]])
def test_it_is_repeatable_and_finite_when_there_is_next_to_nothing_to_count(text):
    given = [Sample(np.array(text), 1)], np.arange(200), 128
    first, again = markov_from_counts(*given), markov_from_counts(*given)
    assert all(np.isfinite(factor).all() for factor in first)
    jax.tree.map(np.testing.assert_array_equal, first, again)


@pytest.mark.real
def test_a_learner_trains_through_the_head_that_the_target_has_now(tiny):
    prompts, texts, small = [[1, 2, 3]], [list(range(9, 30))], {"sequence_length": 64}
    drifted = tiny("llama").with_weights(tiny("far").named_weights())
    learners = (
        specjax.distill.Learner(x, tiny("dflash"), **small) for x in (tiny("llama"), drifted)
    )
    old, new = (learner.update(drifted, prompts, texts) for learner in learners)
    assert old == new


@pytest.mark.parametrize(
    ("kind", "temperature"), [("dspark", 0.0), pytest.param("dflash", 1.5, marks=pytest.mark.real)]
)
def test_a_new_one_learns_and_each_slot_is_as_in_decoding(folders, tmp_path, kind, temperature):
    sizes = NEW | {"prompts": MANY, "held_out": 64 if temperature else 16, "steps": 60}
    sizes |= {"temperature": temperature, "learning_rate": 0.005, "epochs": 8, "head_type": kind}
    result = train(folders["llama"], None, tmp_path, **sizes)
    assert result.held_out_alpha > result.held_out_alpha_start + 0.05
    assert len(result.decoded_slots) == 3
    np.testing.assert_allclose(result.decoded_slots, result.held_out_slots, atol=0.05)
    assert specjax.load(tmp_path).config.method == kind
    with pytest.raises(specjax.OptionError, match="head_type was"):
        train(folders["llama"], None, tmp_path, **sizes | {"head_type": "eagle3", "anchors": None})


@pytest.mark.real
def test_on_a_mesh_with_its_context_trained_as_on_an_accelerator(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(BlockStudent, "_trains_context", True)
    sizes = NEW | {"prompts": MANY, "held_out": 32, "steps": 30, "temperature": 1.5, "remat": True}
    sizes |= {"head_type": "dspark", "head_layers": 2, "mesh": "data=2,model=2", "batch_size": 4}
    result = train(folders["llama"], None, tmp_path, **sizes | {"vocab": None, "epochs": 20})
    assert result.held_out_alpha > result.held_out_alpha_start + 0.05
    np.testing.assert_allclose(result.decoded_slots, result.held_out_slots, atol=0.05)


@pytest.mark.real
@pytest.mark.parametrize(("method", "package"), [("dflash", "z-lab"), ("dspark", "deepspec")])
def test_a_published_one_is_fine_tuned_and_keeps_its_layout(folders, tmp_path, method, package):
    start = specjax.load(write_block(tmp_path / "start", method, package))
    result = train(folders["llama"], tmp_path / "start", tmp_path / "tuned", temperature=1.5)
    assert result.alpha_after > result.alpha_before + 0.02
    assert len(result.decoded_slots) == start.config.drafts
    assert specjax.load(tmp_path / "tuned").config == start.config


@pytest.mark.real
def test_a_new_one_copies_from_its_context_before_any_step():
    require(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    target, random = specjax.load(name), np.random.default_rng(0)
    settings = Settings(head_type="dflash", temperature=0.0, unroll=5)
    design = BlockStudent.design(target.description, settings)
    design = replace(design, config=replace(design.config, from_anchor=True))
    student = BlockStudent(BlockStudent.new(design, target, 0), target, settings)
    texts = [Sample(random.integers(300, 4096, 250), 1) for _ in range(16)]
    texts = responses.score(target, texts, settings, student.target_layers)
    head = student.to_draft(
        student.fitted(student.initial_parameters(np.arange(4096)), texts, texts)
    )
    phrase = random.integers(300, 4096, 20)

    def rank(length):
        (logprobs,) = forced_drafts(target, head, [*phrase] * 2, length, 1).probs
        return (logprobs > logprobs[phrase[length % 20]]).sum()

    # By chance the median is 2,048.
    first, again = (np.median([rank(start + n) for n in range(2, 19)]) for start in (0, 20))
    assert again < 700 < 1400 < first


@pytest.mark.parametrize(
    ("draft", "settings", "named"),
    [
        (None, {"head_type": "medusa"}, "head_type must be one of"),
        (None, {"head_type": "dspark", "anchors": 0}, "anchors must be"),
        (None, {"head_type": "dspark", "head_layers": 99}, "head_layers must be at most"),
        (None, {"head": True, "head_layers": 2}, "has one layer"),
        (None, {"head": True, "anchors": 9}, "for a block drafter"),
        ("dspark", {"head_type": "dflash"}, "of the type dspark"),
        ("dspark", {"head_layers": 2}, "for a new block drafter"),
        ("dspark", {"unroll": 5}, "at most the 4 drafts"),
        ("near", {"head_type": "dspark"}, "not a head"),
        ("dflash2", {}, "DFlash2 drafter, which cannot be trained"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folders, tmp_path, draft, settings, named):
    with pytest.raises(specjax.SpecjaxError, match=named):
        train(folders["llama"], folders.get(draft), tmp_path, **settings)


@pytest.mark.parametrize("flags", [{"output_multiplier": 2}, {"is_causal": True}])
def test_so_is_one_that_its_export_could_not_describe(folders, tmp_path, flags):
    start = write_block(tmp_path / "start", "dflash", "z-lab", **flags)
    with pytest.raises(specjax.ModelError, match="cannot be fine-tuned"):
        train(folders["llama"], start, tmp_path / "tuned")
