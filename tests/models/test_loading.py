import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax import ModelError
from specjax.models.families import read_fields
from tests.support import checkpoints
from tests.support.rollout import logits_of

TOKENS = list(range(30))


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write_llama(tmp_path / "model")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def test_shards(tiny, folder):
    shard(folder)
    assert (logits_of(specjax.load(folder), TOKENS) == logits_of(tiny("llama"), TOKENS)).all()
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(ModelError, match="part-1"):
        specjax.load(folder)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_checkpoint_keeps_its_own_precision(tiny, tmp_path, dtype):
    model = specjax.load(checkpoints.write_llama(tmp_path, dtype=jnp.dtype(dtype)))
    assert model.dtype == dtype
    np.testing.assert_allclose(logits_of(model, TOKENS), logits_of(tiny("llama"), TOKENS), atol=0.2)


def test_rope_theta_in_either_place(tiny, tmp_path):
    old = checkpoints.write_llama(tmp_path / "old", rope_theta=500.0)
    parameters = {"rope_type": "default", "rope_theta": 500.0}
    new = checkpoints.write_llama(tmp_path / "new", rope_parameters=parameters)
    old, new = (logits_of(specjax.load(path), TOKENS) for path in (old, new))
    assert (old == new).all()
    assert not np.allclose(old, logits_of(tiny("llama"), TOKENS), atol=0.01)


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, (None, 8)),
        ({"model_type": "qwen3", "max_window_layers": 1}, ()),
        ({"model_type": "gemma2"}, (8, None)),
        (
            {"model_type": "gemma2", "layer_types": ["full_attention", "sliding_attention"]},
            (None, 8),
        ),
    ],
)
def test_which_layers_have_a_window(tmp_path, changes, windows):
    fields, family = read_fields(
        checkpoints.write_llama(tmp_path, sliding_window=8, **changes), "m"
    )
    assert family.config(fields).windows == windows


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 4}}, "spiral"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}, "short_factor"),
        ({"rope_scaling": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1}}, "llama_4_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "only 8 experts"),
        ({"model_type": "lfm2", "conv_bias": True}, "conv_bias"),
        ({"model_type": "qwen3_5_text", "layer_types": ["mamba"] * 2}, "layer_types"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5}, "swiglu_limit"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits = 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ({"hidden_act": "relu"}, "relu"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "no place for the tensor layers.1"),
        ({"intermediate_size": 64}, r"\(80, 48\), not \(64, 48\)"),
    ],
)
def test_a_config_that_cannot_be_honoured(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        specjax.load(checkpoints.write_llama(tmp_path, **changes))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file(folder, name, share):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(share * len(data))])
    with pytest.raises(ModelError, match=name):
        specjax.load(folder)


def test_a_missing_folder_or_file(folder):
    with pytest.raises(ModelError, match="no folder"):
        specjax.load(folder / "nowhere")
    with pytest.raises(ModelError, match="Cannot open"):
        specjax.load("x" * 300)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="safetensors"):
        specjax.load(folder)


@pytest.mark.parametrize("options", [{"dtype": "int3"}, {"quantize": "int3"}, {"backend": "int3"}])
def test_a_bad_argument(folder, options):
    with pytest.raises(specjax.OptionError, match="int3"):
        specjax.load(folder, **options)


def test_a_nan_in_the_weights_is_an_error_not_a_text(folder):
    name = "model.layers.0.mlp.up_proj.weight"
    checkpoints.edit_tensors(folder, lambda tensors: tensors[name].put(5, np.nan))
    with pytest.raises(specjax.NumericalError):
        specjax.generate(specjax.load(folder), "Hi")


def test_stop_tokens_are_the_generation_configs_that_lie_in_the_vocabulary(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 258, 259, -1]}')
    assert specjax.load(folder).stop_tokens == (7, 258)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, None),
        ({"bias": np.zeros(48, "f")}, None),
        ({"bias": np.ones(48, "f")}, "no place for the tensor layers.0.mlp.down_proj.bias"),
        ({"weight_scale": None}, "down_proj.weight_scale is missing"),
        ({"weight_scale": np.ones((48, 3), "f")}, "3 groups of 80"),
        ({"weight": np.ones((48, 72), np.int8)}, r"I8 \(48, 72\), not"),
        ({"weight_zero_point": np.ones((48, 1), "f")}, "weight_zero_point is F32"),
    ],
)
def test_a_quantised_matrix_is_kept_or_its_fault_is_named(tmp_path, changes, message):
    codes = np.random.default_rng(0).integers(-128, 128, (48, 80), np.int8)
    own = {"weight": codes, "weight_scale": np.full((48, 1), 0.25, "f")} | changes
    own = {f"model.layers.0.mlp.down_proj.{name}": x for name, x in own.items() if x is not None}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "frozen"}
    checkpoints.write_llama(tmp_path, quantization_config=settings)
    checkpoints.edit_tensors(tmp_path, lambda tensors: tensors.update(own))
    if message:
        with pytest.raises(ModelError, match=message):
            specjax.load(tmp_path)
    else:
        found = specjax.load(tmp_path).named_weights()["model.layers.0.mlp.down_proj.weight"]
        np.testing.assert_array_equal(found, codes / 4)
