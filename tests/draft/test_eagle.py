import dataclasses
import json

import numpy as np
import pytest

import specjax
from specjax import ModelError, testing
from specjax.cli import main
from specjax.draft.pairing import check_pair
from tests.support.checkpoints import edit_tensors
from tests.support.heads import KEPT, drafted_logprobs, write_head

TOKENS = np.arange(5, 65, 3)


@pytest.mark.real
@pytest.mark.parametrize(
    ("lookup", "verifier", "backend_name"), [(False, "block", None), (True, "coupled", "jax")]
)
def test_the_contract(tiny, lookup, verifier, backend_name):
    head = tiny("head", backend_name)
    draft = [head, "lookup"] if lookup else head
    testing.check_drafter(draft, tiny("llama", backend_name), verifier=verifier)


def test_auto_and_a_cache_that_rolls_back_change_nothing(tiny):
    target, cache = tiny("llama"), specjax.PromptCache()
    options = {"draft": tiny("head"), "temperature": 2.0, "seed": 0, "max_new_tokens": 30}
    for prompt in TOKENS, [*TOKENS[:9], 7, 8], [*TOKENS[:9], 9]:
        out = specjax.generate(target, prompt, cache=cache, **options)
        alone = specjax.generate(target, prompt, **options)
        assert (out.tokens, out.stats.overlap) == (alone.tokens, pytest.approx(alone.stats.overlap))
    assert (out.stats.cached_tokens, out.stats.accepted > 0) == (9, True)


def test_both_formats_give_one_head(tiny, tmp_path):
    def logprobs(name, **flags):
        head = specjax.load(write_head(tmp_path / name, fc_norm=True, **flags))
        assert head.tokens.tolist() == KEPT.tolist()
        return drafted_logprobs(tiny("llama"), head, TOKENS, 9)

    plain, forged = logprobs("plain"), logprobs("forged", specforge=True)
    np.testing.assert_array_equal(plain, forged)
    normed = logprobs("normed", norm_output=True)
    np.testing.assert_array_equal(normed, logprobs("both", specforge=True, norm_output=True))
    assert np.isclose(plain, normed, atol=1e-4).all(-1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"parallel_drafting": True}, "parallel_drafting"),
        ({"speculators_model_type": "peagle"}, "peagle"),
        ({"layer": {"num_hidden_layers": 2}}, "num_hidden_layers"),
        ({"layer": {"logit_scale": 2}}, "logit_scale"),
        ({"layer": {"model_type": "gemma"}}, "model_type"),
        ({"norm_before_fc": True}, "input_norm.weight is missing"),
        ({"fc_norm": True, "norm_before_fc": True}, "excludes"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight"),
        ({"specforge": True, "eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ({"specforge": True, "norm_before_residual": True}, "norm_before_residual"),
    ],
)
def test_a_flag_that_is_not_understood_is_refused_by_name(tmp_path, flags, named):
    with pytest.raises(ModelError, match=named):
        specjax.load(write_head(tmp_path, **flags))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.update({"mask_hidden": t["norm.weight"]}), "mask_hidden"),
        (lambda t: t.pop("d2t"), "d2t"),
        (lambda t: t.update(d2t=KEPT.copy()), "rising ids"),
        (lambda t: t.update(t2d=~t["t2d"]), "different tokens"),
    ],
)
def test_so_is_a_tensor(tmp_path, change, named):
    edit_tensors(write_head(tmp_path), change)
    with pytest.raises(ModelError, match=named):
        specjax.load(tmp_path)


def test_another_targets_head_is_refused(tiny, folders, tmp_path):
    def head(name, **flags):
        return specjax.load(write_head(tmp_path / name, **flags))

    named = dataclasses.replace(tiny("llama").description, name="mirror/Meta-Big-8B")
    check_pair(named, head("mirrored", made_for="maker/Big-8B"))
    for target, draft, reason in [
        (tiny("gpt2"), head("wide"), "hidden_size of 48, not 32"),
        (tiny("llama"), head("deep", eagle_aux_hidden_state_layer_ids=None), "the target has 2"),
        (tiny("near"), head("sibling", made_for=str(folders["llama"])), "weights are other"),
        (named, head("chat", made_for="maker/Big-8B-Chat"), "made for maker/Big-8B-Chat"),
    ]:
        with pytest.raises(ModelError, match=reason):
            check_pair(target, draft)
    with pytest.raises(ModelError, match="no target"):
        specjax.generate(tiny("head"), [1, 2])


def test_the_command_takes_a_head(folders, tiny, capsys):
    pair = "--target", str(folders["llama"]), "--draft", str(folders["head"])
    with pytest.raises(SystemExit, match="0"):
        main(["generate", *pair, "--raw", "--json", "--max-new-tokens", "9", "Hello"])
    out = json.loads(capsys.readouterr().out)
    assert out["tokens"] == specjax.generate(tiny("llama"), "Hello", max_new_tokens=9).tokens
    assert out["stats"]["drafted"] > 0
