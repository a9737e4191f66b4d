"""Each family against transformers, on tiny random checkpoints that it writes."""

import json

import numpy as np
import pytest

import specjax
from tests.support.checkpoints import write_tokenizer
from tests.support.reference import NO_IDS, SIZES, random_model, randomize, reference_logits
from tests.support.rollout import logits_of
from tests.support.training import train

pytestmark = pytest.mark.real

TOKENS = np.random.default_rng(0).integers(3, 90, size=2100).tolist()
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"rope_theta": 500.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 3.0}
QWEN = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
GEMMA = {"head_dim": 24, "sliding_window": 8, "query_pre_attn_scalar": 30}
GEMMA_2 = GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
GEMMA_3 = GEMMA | {"sliding_window_pattern": 3, "rope_scaling": LINEAR, "rope_theta": 5e4}
GEMMA_3 |= {"rope_local_base_freq": 300.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
ODD_YARN = YARN | {"truncate": False, "beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.5}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2, 3, 4, 9], "long_factor": [9.0] * 6}
PHI = {"rope_scaling": LONG, "partial_rotary_factor": 0.75, "max_position_embeddings": 16384}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
GRANITE |= {"attention_multiplier": 0.1}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
HYBRID = {"full_attention_interval": 2, "head_dim": 32, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 72}
HYBRID_MIXTURE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 24}
GEMMA_4 = {"head_dim": 16, "global_head_dim": 288, "sliding_window": 8, "num_hidden_layers": 4}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
SMALL_GEMMA_4 = GEMMA_4 | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 100}
SMALL_GEMMA_4 |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
LARGE_GEMMA_4 = GEMMA_4 | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 4.0}
LARGE_GEMMA_4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LARGE_GEMMA_4 |= EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}
LFM = {"full_attn_idxs": [1], "block_multiple_of": 24}


def assert_matches(model, reference, length=None):
    expected = reference_logits(reference, TOKENS[:length])
    np.testing.assert_allclose(logits_of(model, TOKENS[:length]), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA_3}),
        ("llama", {"rope_parameters": LINEAR | {"rope_theta": 1e4}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 300, "head_dim": 24}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", QWEN),
        ("qwen2", {"sliding_window": 8, "tie_word_embeddings": True}),
        ("qwen3", QWEN | {"attention_bias": True}),
        ("qwen3", {"head_dim": 24, "rope_theta": 1e6}),
        ("gemma2", GEMMA_2),
        ("gemma3_text", GEMMA_3),
        ("qwen3", {"head_dim": 24, "rope_scaling": YARN}),
        ("llama", {"rope_scaling": ODD_YARN}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
        ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}),
        ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
        ("phi3", PHI),
        ("phi3", {"sliding_window": 300}),
        ("olmo2", {}),
        ("olmo3", {"num_hidden_layers": 4, "sliding_window": 8, "rope_scaling": YARN}),
        ("granitemoe", GRANITE),
        ("granitemoeshared", GRANITE | {"shared_intermediate_size": 40}),
        ("mixtral", {"sliding_window": 300}),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 24}),
        ("qwen3_5_text", HYBRID),
        ("qwen3_5_moe_text", HYBRID_MIXTURE),
        ("lfm2", LFM),
        ("gemma4_text", SMALL_GEMMA_4),
        ("gemma4_text", LARGE_GEMMA_4),
        ("gpt_oss", {"num_local_experts": 6, "head_dim": 16, "sliding_window": 8}),
    ],
)
def test_logits_past_the_window_and_at_long_positions(backend, tmp_path, kind, changes):
    reference = random_model(kind, **changes)
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_matches(specjax.load(tmp_path, backend=backend), reference)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", QWEN),
        ("gemma2", GEMMA),
        ("gemma3_text", GEMMA_3),
        ("smollm3", {"num_hidden_layers": 4}),
        ("phi3", PHI),
        ("olmo3", {"num_hidden_layers": 4, "sliding_window": 8, "rope_scaling": YARN}),
        ("mixtral", {}),
        ("gemma4_text", LARGE_GEMMA_4),
        ("qwen3_moe", EXPERTS),
        ("qwen3_5_moe_text", HYBRID_MIXTURE),
        ("lfm2", LFM),
    ],
)
def test_an_older_config_that_leaves_much_to_defaults(tmp_path, kind, changes):
    reference = random_model(kind, **changes)
    reference.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | SIZES | changes))
    assert_matches(specjax.load(tmp_path), reference, 100)


def test_the_text_model_of_a_gemma_3_that_also_sees(transformers, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA_3, vision_config=vision, mm_tokens_per_image=4
    )
    reference = randomize(transformers.Gemma3ForConditionalGeneration(config))
    reference.save_pretrained(tmp_path)
    assert_matches(specjax.load(tmp_path), reference, 100)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral3", {"model_type": "mistral"}),
        ("qwen2_5_vl", {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}),
        ("qwen3_vl", {"head_dim": 16, "rope_scaling": {"mrope_section": [2, 3, 3]}}),
        ("qwen3_5", HYBRID),
        ("qwen3_5_moe", HYBRID_MIXTURE),
        ("lfm2_vl", LFM),
        ("gemma4", SMALL_GEMMA_4 | {"pad_token_id": 0}),
    ],
)
def test_other_text_models_that_also_see_are_read_and_saved(transformers, tmp_path, kind, changes):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 64}
    text = SIZES | NO_IDS | changes
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    reference = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(tmp_path / "whole")
    assert_matches(model := specjax.load(tmp_path / "whole"), reference, 100)
    model.save(saved := tmp_path / "text")
    assert_matches(model, transformers.AutoModelForCausalLM.from_pretrained(saved), 100)


def test_experts_that_are_stored_as_one_tensor(tmp_path):
    reference = random_model("qwen3_5_moe_text", **HYBRID_MIXTURE)
    reference.save_pretrained(tmp_path, save_original_format=False)
    model = specjax.load(tmp_path)
    assert model.config.experts.stacked
    assert_matches(model, reference, 100)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", QWEN),
        ("gemma3_text", GEMMA_3),
        ("smollm3", {"no_rope_layer_interval": 2}),
        ("granite", GRANITE),
    ],
)
def test_a_draft_cut_from_it_loads_in_transformers(transformers, tmp_path, kind, changes):
    random_model(kind, vocab_size=259, **changes).save_pretrained(target := tmp_path / "target")
    train(write_tokenizer(target), target, out := tmp_path / "draft", steps=1, layers=2)
    assert_matches(specjax.load(out), transformers.AutoModelForCausalLM.from_pretrained(out), 100)
