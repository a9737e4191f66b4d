"""DFlash, DSpark and DFlash2 in decoding. test_block_reference.py has their logits."""

import json

import jax
import numpy as np
import pytest

import specjax
from specjax import ModelError, testing
from specjax.cli import main
from tests.support import blocks
from tests.support.accelerators import gpu, on_a_gpu
from tests.support.blocks import BLOCK, write_block
from tests.support.checkpoints import VOCAB, edit_tensors
from tests.support.heads import forced_drafts

TOKENS = np.arange(5, 65, 3)
SLIDING = {
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": 6,
    "use_sliding_window": True,
}


def drafted(tiny, folder, tokens=TOKENS, slots=3, **held):
    return forced_drafts(tiny("llama", **held), specjax.load(folder, **held), tokens, 9, slots)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "lookup", "verifier", "backend_name"),
    [
        ("dspark", False, "block", None),
        ("dflash", True, "coupled", "jax"),
        ("dflash2", False, "rejection", None),
    ],
)
def test_the_contract(tiny, name, lookup, verifier, backend_name):
    head = tiny(name, backend_name)
    draft = [head, "lookup"] if lookup else head
    testing.check_drafter(draft, tiny("llama", backend_name), verifier=verifier)


def test_auto_drafts_no_more_than_a_block_and_a_cache_that_rolls_back_changes_nothing(tiny):
    target, cache = tiny("llama"), specjax.PromptCache()
    policy = specjax.auto(target, [tiny("dspark"), "lookup"])
    assert (policy.max_drafts, policy.costs.later) == (BLOCK, 0)
    options = {"draft": tiny("dspark"), "temperature": 2.0, "seed": 0, "max_new_tokens": 30}
    for prompt in TOKENS, [*TOKENS[:9], 7, 8], [*TOKENS[:9], 9]:
        out = specjax.generate(target, prompt, cache=cache, **options)
        alone = specjax.generate(target, prompt, **options)
        assert (out.tokens, out.stats.overlap) == (alone.tokens, pytest.approx(alone.stats.overlap))
    assert (out.stats.cached_tokens, out.stats.accepted > 0) == (9, True)


def test_the_formats_differ_only_in_their_taps_and_their_layout(tiny, tmp_path):
    """The fill-in layout's first draft comes from the row of the other layout's second."""

    def logprobs(package, slots, **flags):
        folder = write_block(tmp_path / f"{package}{slots}", "dflash", package, **flags)
        assert specjax.load(folder).config.drafts == slots
        return drafted(tiny, folder, slots=slots).probs

    fill_in, next_token = logprobs("z-lab", BLOCK - 1), logprobs("deepspec", BLOCK)
    np.testing.assert_allclose(fill_in, next_token[1:], atol=1e-5)
    np.testing.assert_array_equal(fill_in, logprobs("speculators", BLOCK - 1))
    np.testing.assert_array_equal(
        next_token, logprobs("speculators", BLOCK, sample_from_anchor=True)
    )


def test_deepspecs_dspark_is_that_of_speculators_and_uses_its_own_copies(tiny, tmp_path):
    folder = write_block(tmp_path / "deep", package="deepspec", rope_is_neox_style=True)
    theirs = tiny("llama").named_weights()
    expected = drafted(tiny, write_block(tmp_path / "plain"))
    np.testing.assert_array_equal(drafted(tiny, folder).probs, expected.probs)
    for name in "embed_tokens.weight", "lm_head.weight":
        before, other = drafted(tiny, folder).probs, np.array(theirs["model.embed_tokens.weight"])
        edit_tensors(folder, lambda tensors: tensors.update({name: 2 * other}))  # noqa: B023
        assert not np.allclose(drafted(tiny, folder).probs, before, atol=0.01)


def test_a_slot_hears_only_of_the_token_before_it_and_not_of_the_number_of_drafts(tiny, folders):
    other = np.where(np.arange(len(TOKENS)) == 9, 77, TOKENS)  # the first draft
    usual, changed = drafted(tiny, folders["dspark"]), drafted(tiny, folders["dspark"], other)
    assert (usual.probs == changed.probs).all(-1).tolist() == [True, False, True]
    assert (usual.confidence == changed.confidence).tolist() == [True, False, True]
    longer = drafted(tiny, folders["dspark"], slots=BLOCK + 2)
    np.testing.assert_allclose(longer.probs[:3], usual.probs, atol=1e-5)
    assert longer.counts == BLOCK


@pytest.mark.parametrize(
    ("method", "layer"),
    [("dspark", None), pytest.param("dflash2", SLIDING, marks=pytest.mark.real)],
)
def test_the_kernels_and_a_gpus_caches_agree_with_plain_jax(tiny, tmp_path, method, layer):
    folder = write_block(tmp_path, method, layer=layer)
    expected = drafted(tiny, folder, backend="jax").probs
    np.testing.assert_allclose(drafted(tiny, folder).probs, expected, atol=3e-4)
    models = tiny("llama", "jax"), specjax.load(folder, backend="jax")
    with gpu():
        found = forced_drafts(*(on_a_gpu(model, "cudnn") for model in models), TOKENS, 9, 3)
    np.testing.assert_allclose(found.probs, expected, atol=3e-4)


@pytest.mark.real
@pytest.mark.parametrize(("name", "quantize"), [("dspark", "int4"), ("dflash2", "int8")])
def test_quantised_it_drafts_much_the_same_and_the_text_is_the_targets(
    tiny, backend, name, quantize
):
    target, head = (tiny(each, backend, quantize=quantize) for each in ("llama", name))
    models = [(target, head), (target, tiny(name, backend))]
    rounded, exact = (np.exp(forced_drafts(*pair, TOKENS, 9, 3).probs) for pair in models)
    assert np.minimum(rounded, exact).sum(-1).mean() > (0.8 if quantize == "int8" else 0.5)
    out = specjax.generate(target, TOKENS, draft=head, num_draft=3, max_new_tokens=12)
    assert out.tokens == specjax.generate(target, TOKENS, max_new_tokens=12).tokens


@pytest.mark.real
def test_a_constraint_that_forbids_all_of_the_selectors_candidates_still_gets_drafts(tiny):
    options = {"draft": tiny("dflash2"), "num_draft": 3, "temperature": 1.0, "seed": 0}
    stats = specjax.generate(tiny("llama"), "Hi", regex="[xy]{30}", **options).stats
    assert stats.drafted > 2.5 * stats.rounds
    assert stats.accepted


@pytest.mark.real
@pytest.mark.parametrize("extra", [-2, 2])
def test_its_vocabulary_may_be_padded_otherwise_than_the_targets(tiny, tmp_path, extra):
    def resize(tensors):
        for name in (f"markov_head.markov_w{i}.weight" for i in (1, 2)):
            tensors[name] = np.resize(tensors[name], (VOCAB + extra, blocks.RANK))

    folder = write_block(tmp_path, layer={"vocab_size": VOCAB + extra}, draft_vocab_size=None)
    edit_tensors(folder, resize)
    options = {"temperature": 2.0, "seed": 0, "verifier": "coupled", "max_new_tokens": 30}
    out = specjax.generate(
        tiny("llama"), TOKENS, draft=specjax.load(folder), num_draft=3, **options
    )
    assert out.tokens == specjax.generate(tiny("llama"), TOKENS, **options).tokens
    assert out.stats.accepted


@pytest.mark.real
def test_nan_in_the_drafter_only_costs_its_drafts(tiny, tmp_path):
    edit_tensors(write_block(tmp_path), lambda tensors: tensors["fc.weight"].fill(np.nan))
    options = {"temperature": 2.0, "seed": 0, "verifier": "coupled", "max_new_tokens": 9}
    out = specjax.generate(tiny("llama"), TOKENS, draft=specjax.load(tmp_path), **options)
    assert out.tokens == specjax.generate(tiny("llama"), TOKENS, **options).tokens


@pytest.mark.parametrize(
    ("method", "package", "flags", "named"),
    [
        ("dspark", "speculators", {"markov_head_type": "rnn"}, "markov_head_type"),
        ("dspark", "speculators", {"markov_rank": 0}, "confidence_head_with_markov"),
        ("dspark", "speculators", {"markov_rank": 9}, "markov_w1"),
        ("dspark", "speculators", {"enable_confidence_head": False}, "confidence_head"),
        ("dspark", "speculators", {"mask_token_id": None}, "mask_token_id"),
        ("dspark", "speculators", {"mask_token_id": VOCAB}, "mask_token_id"),
        ("dspark", "speculators", {"block_size": 10**6}, "block_size"),
        ("dspark", "speculators", {"sample_from_anchor": "yes"}, "sample_from_anchor"),
        ("dspark", "speculators", {"aux_hidden_state_layer_ids": None}, "aux_hidden_state"),
        ("dspark", "speculators", {"layer": {"model_type": "gemma4"}}, "model_type"),
        ("dflash", "speculators", {"block_size": 1}, "block_size"),
        ("dflash", "speculators", {"draft_vocab_size": 9}, "lm_head.weight is missing"),
        ("dflash", "speculators", {"layer": SLIDING | {"sliding_window": 2}}, "hold the block"),
        ("dflash2", "speculators", {"conv_group_size": 5}, "conv_group_size"),
        ("dflash2", "speculators", {"trimmed": True}, "whole vocabulary"),
        ("dspark", "deepspec", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
        ("dspark", "deepspec", {"target_layer_ids": [0, 1]}, "last layer"),
        ("dspark", "deepspec", {"rope_is_neox_style": False}, "rope_is_neox_style"),
        ("dflash", "z-lab", {"dflash_config": {"attention_sink_bias": True}}, "attention_sink"),
        ("dflash", "z-lab", {"dflash_config": {"attention_value_scale": 0.6}}, "value_scale"),
        ("dflash", "z-lab", {"dflash_config": "on"}, "dflash_config"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, method, package, flags, named):
    with pytest.raises(ModelError, match=named):
        specjax.load(write_block(tmp_path, method, package, **flags))


def test_so_are_a_learnt_mask_and_another_targets_drafter(tiny, tmp_path):
    (write_block(tmp_path) / "mask_embedding.pt").touch()
    with pytest.raises(ModelError, match=r"mask_embedding\.pt"):
        specjax.draft.drafter(specjax.load(tmp_path), tiny("llama"))
    with pytest.raises(ModelError, match="hidden_size of 48, not 32"):
        specjax.draft.drafter(tiny("dflash"), tiny("gpt2"))


def test_it_holds_no_copy_of_the_targets_matrices(tiny):
    drafter, theirs = specjax.draft.drafter(tiny("dflash"), tiny("llama")), tiny("llama").weights
    borrowed = jax.tree.leaves((drafter.embedding, drafter.output))
    assert {id(x) for x in borrowed} <= {id(x) for x in jax.tree.leaves(theirs)}


@pytest.mark.real
def test_bench_and_plan_take_one(folders, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where plan writes its plot
    (prompts := tmp_path / "prompts.txt").write_text("Hello")
    pair = "--target", str(folders["llama"]), "--draft", str(folders["dspark"])

    def run(command):
        with pytest.raises(SystemExit, match="0"):
            main([command, *pair, "--prompts", str(prompts), "--max-new-tokens", "9", "--json"])
        return json.loads(capsys.readouterr().out)

    assert run("bench")["alpha"] is not None
    (found,) = run("plan")["candidates"].values()
    # By the tests' costs, the pass takes 0.01 once, and each draft 0.01 to verify.
    expected = [
        specjax.theory.expected_tokens(found["alpha"], k) / (1.01 + k / 100) for k in (1, 4)
    ]
    assert len(found["predicted"]) == BLOCK
    assert found["predicted"]["4"] / found["predicted"]["1"] == pytest.approx(
        expected[1] / expected[0], rel=0.005
    )
