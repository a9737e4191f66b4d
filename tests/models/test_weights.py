"""`named_weights`, `with_weights` and `save`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from tests.support.rollout import logits_of

MATRIX = "model.layers.1.self_attn.v_proj.weight"
A, B = (np.random.default_rng(0).normal(size=s).astype(np.float32) for s in ((2, 48), (24, 2)))
LORA = {MATRIX.replace("weight", f"lora_{n}.weight"): x for n, x in zip("AB", (A, B), strict=True)}
MESH = {"mesh": "data=2,model=4"}
HELD = [{}, {"backend": "jax"}, {"quantize": "int8"}]
HELD += [
    pytest.param(held, marks=pytest.mark.real)
    for held in (
        {"quantize": "int4"},
        {"dtype": "bfloat16"},
        {"backend": "jax", "quantize": "int8"},
        {"backend": "jax", "quantize": "int4"},
        {"backend": "jax", "dtype": "bfloat16"},
        MESH,
        MESH | {"quantize": "int8"},
    )
]


def stored(folder):
    return load_file(folder / "model.safetensors")


def assert_same(model, other):
    for ours, theirs in zip(*(jax.tree.leaves(x.weights) for x in (model, other)), strict=True):
        assert (ours.dtype, ours.sharding) == (theirs.dtype, theirs.sharding)
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("llama", {}),
        ("gemma", {}),
        ("gpt2", {}),
        ("hybrid", {}),
        pytest.param("llama", MESH, marks=pytest.mark.real),
        pytest.param("hybrid", {"mesh": "model=2"}, marks=pytest.mark.real),
    ],
)
def test_the_weights_are_the_checkpoints_and_a_saved_model_loads(
    tiny, folders, tmp_path, name, held
):
    model, expected = tiny(name, **held), stored(folders[name])
    expected = {key: array for key, array in expected.items() if not key.startswith("mtp.")}
    if model.config.tied:
        expected.pop("lm_head.weight", None)
    weights = model.named_weights()
    assert weights.keys() == expected.keys()
    for key, array in weights.items():
        np.testing.assert_allclose(array, expected[key], atol=1e-6)
    model.with_weights(weights).save(tmp_path / "saved")
    again = specjax.load(tmp_path / "saved", **held)
    assert_same(again, model)
    assert (again.config, again.tokenizer) == (model.config, model.tokenizer)


@pytest.mark.parametrize("held", HELD)
def test_a_swap_gives_what_loading_would(tiny, folders, held):
    assert_same(tiny("llama", **held).with_weights(stored(folders["far"])), tiny("far", **held))


@pytest.mark.parametrize("held", HELD)
def test_a_partial_swap_keeps_the_matrices_that_are_stacked_with_it(tiny, folders, held):
    model = tiny("llama", **held)
    new = model.with_weights({MATRIX: jnp.asarray(stored(folders["far"])[MATRIX])})
    expected = model.named_weights() | {MATRIX: tiny("far", **held).named_weights()[MATRIX]}
    rounded_again = {"int8": 0.003, "int4": 0.05}.get(held.get("quantize"), 0)
    for name, array in new.named_weights().items():
        slack = rounded_again if ".1.self_attn" in name and name != MATRIX else 0
        np.testing.assert_allclose(np.float32(array), np.float32(expected[name]), atol=1e-6 + slack)


def test_a_swap_compiles_nothing_and_drops_a_prompt_cache(tiny, folders, compilations):
    options = {"draft": tiny("near"), "num_draft": 4, "max_new_tokens": 20}
    expected, cache = specjax.generate(tiny("far"), "Hello", **options), specjax.PromptCache()
    specjax.generate(tiny("llama"), "Hello", cache=cache, **options)
    weights = jax.tree.map(jnp.asarray, stored(folders["far"]))
    compilations.clear()
    out = specjax.generate(tiny("llama").with_weights(weights), "Hello", cache=cache, **options)
    assert (out.tokens, out.stats.cached_tokens, compilations) == (expected.tokens, 0, [])


def test_a_lora_is_added_and_can_be_differentiated(tiny, folders):
    merged = stored(folders["llama"])[MATRIX] + 0.5 * B @ A
    found = tiny("llama").with_weights(LORA, lora_scale=0.5).named_weights()[MATRIX]
    np.testing.assert_allclose(found, merged, atol=1e-6)

    @jax.jit
    @jax.grad
    def slope(weights, model):
        return logits_of(model.with_weights(weights, lora_scale=0.5), [1, 2, 3]).sum()

    whole = slope({MATRIX: merged}, tiny("llama", "jax"))[MATRIX]
    of_a = slope(LORA, tiny("llama", "jax"))[next(iter(LORA))]
    np.testing.assert_allclose(of_a, 0.5 * B.T @ whole, rtol=1e-3, atol=1e-3)


def test_the_callers_array_may_change_afterwards(tiny, backend):
    given = {"model.norm.weight": np.ones(48, np.float32), MATRIX: np.ones((24, 48), np.float32)}
    model = tiny("llama", backend).with_weights(given)
    for name, array in given.items():
        array[:] = 0
        assert model.named_weights()[name].all()


@pytest.mark.parametrize(
    ("weights", "scale", "message"),
    [
        ({MATRIX[:-1]: A}, None, f"Did you mean {MATRIX}"),
        ({MATRIX: A}, None, r"must have the shape \(24, 48\), not \(2, 48\)"),
        ({MATRIX: np.zeros((24, 48), int)}, None, "array of floats"),
        ([A], None, "must be a dict"),
        (LORA, None, "need lora_scale"),
        (dict([next(iter(LORA.items()))]), 1, "needs both"),
        (dict.fromkeys(LORA, A), 1, "B @ A must be"),
    ],
)
def test_bad_weights_are_named(tiny, weights, scale, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        tiny("llama").with_weights(weights, lora_scale=scale)


def test_saving_overwrites_nothing(tiny, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for place in tmp_path, tmp_path / "notes":
        with pytest.raises(specjax.StorageError):
            tiny("llama").save(place)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.real
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_transformers_and_specjax_take_each_others_weights(tiny, transformers, tmp_path, name):
    import torch

    tiny(name).save(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = theirs(torch.tensor([[1, 2, 3]])).logits[0].detach().numpy()
    state = {key: tensor.numpy() for key, tensor in theirs.state_dict().items()}
    np.testing.assert_allclose(logits_of(tiny(name), [1, 2, 3]), expected, atol=1e-4)
    assert_same(tiny(name).with_weights(state), tiny(name))
