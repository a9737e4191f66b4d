"""The Hopper kernel, through a stand-in for Mosaic GPU."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import ops
from specjax.ops import flash, fused, hopper
from specjax.ops.caches import CacheShape
from specjax.ops.definition import Attention
from specjax.ops.fused import Shape
from tests.support.accelerators import Gpu, card, on_a_gpu
from tests.support.checkpoints import write_llama
from tests.support.mosaic import mosaic

HEADS = Shape(2, 1, 64, "bfloat16")


@pytest.fixture(autouse=True)
def stand_in():
    with mosaic():
        yield


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def uses_the_kernel(model, batch, tokens):
    ids = np.zeros((batch, tokens), np.int32)
    return "name=_attend" in str(
        jax.make_jaxpr(lambda: model(ids, ids, model.init_cache(batch, 64)))()
    )


@pytest.mark.parametrize(
    "shape",
    [
        Shape(3, 1, 64, "bfloat16"),
        pytest.param(Shape(4, 2, 64, "bfloat16", windows=(9,)), marks=pytest.mark.real),
        pytest.param(Shape(16, 1, 128, "float16"), marks=pytest.mark.real),
    ],
    ids=["one head of keys", "a window", "two tiles of queries"],
)
def test_attention_is_the_definition(shape):
    assert 0 < fused.largest_error("hopper", shape, jax.devices()[0], 1, "gpu") < fused.TOLERANCE


def test_a_split_goes_round_its_ring_and_takes_a_blocks_own_mask():
    batch, context, shape = 66, 300, CacheShape(66, 1, 384, 64, "bfloat16")
    prompt = np.tile(np.arange(context), (batch, 1))
    at = np.arange(batch)[:, None] * 4 + [[9, 10, 10]]
    mask = np.tile([[1, 0, 0], [1, 1, 0], [1, 0, 1]], (batch, 1, 1)).astype(bool)
    tree = ops.Block(at, at, at[:, :1] + np.arange(3), mask)

    @jax.jit(static_argnums=0)
    def attend(kernel):
        held, how = ops.empty_cache(shape, kernel, "gpu"), Attention(0.2)
        held = held.store(normal(batch, context, 128), ops.Block(prompt, prompt), how)
        return held.attend(normal(batch, 3, 256), tree, how)[0]

    np.testing.assert_allclose(attend("hopper"), attend("jax"), atol=fused.TOLERANCE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("wide"), width=256)
    return specjax.load(folder, dtype="bfloat16", backend="jax")


def logits_of(model, tokens=((5, 6, 7),)):
    return model(jnp.array(tokens), jnp.arange(3)[None], model.init_cache(1, 8))[0]


def test_a_model_uses_the_kernel_for_a_small_round_on_its_gpu(model):
    fast = on_a_gpu(model, "hopper")
    assert [uses_the_kernel(fast, *n) for n in ((66, 32), (67, 1), (1, 33))] == [True, False, False]
    expected = jax.jit(logits_of)(model)
    np.testing.assert_allclose(jax.jit(logits_of)(fast), expected, atol=0.05 * expected.std())
    assert not uses_the_kernel(replace(model, attention="hopper"), 1, 1)


def test_it_can_be_differentiated_mapped_and_exported(model):
    def transformed(model):
        slopes = jax.grad(lambda model: jnp.square(logits_of(model)).mean())(model)
        mapped = jax.vmap(lambda tokens: logits_of(model, tokens))(jnp.arange(6).reshape(2, 1, 3))
        return slopes.weights["layers"][0]["qkv"]["weight"].astype("float32"), mapped

    fast = on_a_gpu(model, "hopper")
    for found, expected in zip(*map(jax.jit(transformed), (fast, model)), strict=True):
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    exported = jax.export.export(jax.jit(lambda: logits_of(fast)), platforms=["cuda"])()
    assert "stablehlo.while" not in exported.mlir_module()  # the stand-in's loop over programs


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(fused.jax, "device_put", lambda arrays, device=None: arrays)
    monkeypatch.setattr(fused, "quick_jit", lambda function, _: jax.jit(function))
    monkeypatch.setattr(hopper, "OLDEST_JAX", ())
    (device := Gpu()).compute_capability = "9.0"
    return device


def test_it_is_used_when_asked_for_and_not_on_a_mesh(h100, monkeypatch, folders):
    monkeypatch.setattr(fused, "largest_error", lambda *_: 0.0)  # which is tested above
    assert fused.choose(None, HEADS, h100, "m") == "cudnn"
    assert fused.choose("hopper", HEADS, h100, "m") == "hopper"
    with pytest.raises(specjax.OptionError, match="not on a mesh"):
        specjax.load(folders["llama"], attention="hopper", mesh=f"data={jax.device_count()}")


def test_a_wrong_kernel_is_refused(h100, monkeypatch):
    def by_another_scale(scale, *arrays):
        return flash.by_jax("xla", 2 * scale, *arrays)

    monkeypatch.setattr(hopper, "_attend", by_another_scale)
    with pytest.raises(specjax.OptionError, match=r"cannot use hopper.*off by"):
        fused.choose("hopper", HEADS, h100, "m")


@pytest.mark.parametrize(
    ("size", "capability", "version", "cause"),
    [
        (64, "8.9", (0, 11, 2), "H100 or H200"),
        (256, "9.0", (0, 11, 2), "64 or 128 features, not 256"),
        (64, "9.0", (0, 10, 2), r"JAX 0\.11\.2"),
    ],
)
def test_what_it_cannot_take_is_refused_by_name(monkeypatch, size, capability, version, cause):
    monkeypatch.setattr(jax, "__version_info__", version)
    with pytest.raises(specjax.OptionError, match=cause):
        fused.choose("hopper", HEADS._replace(size=size), card("gpu", capability), "m")
