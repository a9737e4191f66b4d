"""Qwen3.5's MTP layer, as a draft and as a student."""

import gc
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import ModelError, OptionError, testing
from specjax.models.shipped import mtp_of
from tests.support.checkpoints import edit_tensors, write_hybrid
from tests.support.drafters import two_steps
from tests.support.training import PROMPTS, train

OPTIONS = {"max_new_tokens": 24, "stop_tokens": [], "num_draft": 3}


def test_it_gives_the_plain_text_and_is_read_once(folders):
    target = specjax.load(folders["hybrid"])
    out = specjax.generate(target, "Hello", draft="mtp", **OPTIONS)
    assert out.stats.drafted
    assert out.tokens == specjax.generate(target, "Hello", max_new_tokens=24, stop_tokens=[]).tokens
    layer = weakref.ref(mtp_of(target))
    assert layer() is mtp_of(target)
    del target
    gc.collect()
    assert layer() is None


@pytest.mark.real
def test_it_keeps_the_contract(tiny):
    testing.check_drafter(["mtp", "lookup"], tiny("hybrid"))


@pytest.mark.real
def test_on_a_mesh_it_drafts_as_on_one_device(tiny):
    options = OPTIONS | {"draft": "mtp", "temperature": 2.0, "seed": 0, "batch_size": 2}
    expected, found = (
        specjax.generate_batch(tiny("hybrid", "jax", mesh=mesh), ["Hi", "Hello"], **options)
        for mesh in (None, "data=2,model=2")
    )
    assert [out.tokens for out in found] == [out.tokens for out in expected]
    assert any(out.stats.accepted for out in found)


@pytest.mark.real
def test_two_steps_match_the_layer_of_transformers(transformers, tiny, folders):
    """transformers skips these tensors, so they are put into its general `MtpLayer`."""
    import torch
    from transformers.modeling_layers import MtpLayer

    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folders["hybrid"], attn_implementation="eager"
    )
    body, stored = reference.model, load_file(folders["hybrid"] / "model.safetensors")
    layer = MtpLayer(reference.config, type(body.layers[1]), type(body.norm), layer_idx=1)
    names = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj"}
    names |= {"norm": "post_norm", "layers": "mtp_block"}
    state = {}
    for name in (name.split(".") for name in stored if name.startswith("mtp.")):
        rest = name[3:] if name[1] == "layers" else name[2:]
        state[".".join([names[name[1]], *rest])] = torch.tensor(stored[".".join(name)])
    for ours, parts in ("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"]):
        experts = "mtp_block.mlp.experts"
        each = [[state.pop(f"{experts}.{e}.{part}.weight") for part in parts] for e in range(6)]
        state[f"{experts}.{ours}"] = torch.stack([torch.cat(own) for own in each])
    layer.load_state_dict(state)

    def last_state(tokens, states):
        at = torch.arange(len(tokens))[None]
        mask = torch.full((len(tokens),) * 2, -torch.inf).triu(1)[None, None]
        embedded = body.embed_tokens(torch.tensor([tokens]))
        return layer(embedded, states, body.rotary_emb(states, at), mask, at, None)[:, -1:]

    text, expected = [5, 9, 200, 31, 7, 88], []
    with torch.no_grad():
        states = body(torch.tensor([text[:-1]])).last_hidden_state
        for tokens in text[1:], [*text[1:], 42]:
            states = torch.cat([states, last_state(tokens, states)], 1)
            expected.append(reference.lm_head(states[0, -1]).softmax(-1).numpy())

    np.testing.assert_allclose(two_steps("mtp", tiny("hybrid"), text, 42), expected, atol=1e-4)


@pytest.mark.real
def test_it_is_fine_tuned_and_its_export_drafts_better(tiny, folders, tmp_path):
    result = train(folders["hybrid"], "mtp", tmp_path, steps=96)
    assert result.alpha_after > 1.25 * result.alpha_before
    assert result.held_out_alpha == pytest.approx(result.alpha_after, abs=0.03)
    given, exported = (load_file(x / "model.safetensors") for x in (folders["hybrid"], tmp_path))
    assert exported.keys() == {name for name in given if name.startswith("mtp.")}
    options = OPTIONS | {"temperature": 1.0, "seed": 0}
    alphas = [
        specjax.generate(tiny("hybrid"), PROMPTS[0], draft=draft, **options).stats.alpha
        for draft in ("mtp", specjax.load(tmp_path))
    ]
    assert alphas[1] > alphas[0]


def test_a_target_without_one_is_told_why(tiny, tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]

    edit_tensors(write_hybrid(tmp_path), drop)
    with pytest.raises(ModelError, match="quantising often drop them"):
        specjax.draft.drafter("mtp", specjax.load(tmp_path))
    with pytest.raises(ModelError, match="has no MTP layer"):
        specjax.draft.drafter("mtp", tiny("llama"))
    with pytest.raises(OptionError, match=r"needs a target from specjax\.load"):
        specjax.draft.drafter("mtp", testing.toy_model(0))
    with pytest.raises(OptionError, match=r"Outside jax\.jit"):
        jax.jit(lambda target: specjax.draft.drafter("mtp", target))(tiny("hybrid"))
