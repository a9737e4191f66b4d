"""The Hopper kernels, through a stand-in for Mosaic GPU."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import ops
from specjax.ops import fused
from specjax.ops.caches import CacheShape
from specjax.ops.definition import Attention
from specjax.ops.fused import Shape
from specjax.ops.hopper import cache, checking, linear, product
from specjax.ops.pointwise import Fused, Norm
from tests.support.accelerators import Gpu, card, on_a_gpu
from tests.support.checkpoints import write_llama
from tests.support.mosaic import hopper

HEADS = Shape(2, 1, 64, "bfloat16")


@pytest.fixture(autouse=True)
def stand_in():
    with hopper():
        yield


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def kernels_in(function, *arguments):
    return str(jax.make_jaxpr(function)(*arguments)).count("gpu_kernel[")


def steps(rows, outputs, inputs):
    rms, residual = Norm("rms", 0.5, normal(inputs)), normal(1, rows, outputs, seed=1)
    return {
        "norm": Fused(rms),
        "swiglu": Fused("swiglu", residual=residual),
        "geglu": Fused("geglu", Norm("rms", 0.1, normal(outputs)), residual),
        "gelu": Fused("gelu", residual=residual, bias=normal(outputs)),
        "clamped": Fused("clamped", residual=residual, gain=0.3),
        "layer norm": Fused(Norm("layer", 0.1, normal(inputs), normal(inputs, seed=1))),
    }


@pytest.mark.parametrize(
    ("kind", "rows", "outputs", "inputs", "step"),
    [
        ("bfloat16", 1, 48, 2560, "norm"),
        ("bfloat16", 64, 128, 640, "swiglu"),
        ("float16", 9, 16, 128, "geglu"),
        ("bfloat16", 3, 80, 384, "gelu"),
        ("bfloat16", 3, 16, 128, "clamped"),
        ("bfloat16", 3, 16, 128, "layer norm"),
        ("int8", 5, 48, 2688, "norm"),
        ("int8", 32, 32, 128, "swiglu"),
    ],
)
def test_a_product_is_the_definition(kind, rows, outputs, inputs, step):
    matrix = normal(outputs, inputs) / inputs**0.5
    weight = ops.prepare(matrix, "jax", kind) if kind == "int8" else jnp.asarray(matrix, kind)
    how = steps(rows, outputs, inputs)[step]
    x = 3 * normal(1, rows, inputs * (2 if how.before in ops.pointwise.GATED else 1))
    assert kernels_in(lambda x: linear.linear(x, weight, None, how), x)
    found, expected = (
        jax.jit(lambda x, way=way: way(x, weight, None, how))(x)
        for way in (linear.linear, ops.linear)
    )
    np.testing.assert_allclose(found, expected, atol=2e-3 * expected.std())


@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
def test_a_bad_row_spoils_no_other(kind):
    matrix, x = normal(16, 128), normal(4, 128)
    weight = ops.prepare(matrix, "jax", kind) if kind == "int8" else jnp.asarray(matrix, kind)
    x[1, 7], x[2] = np.nan, 0
    y = linear.linear(x, weight, None, Fused())
    assert jnp.isfinite(y).sum(1).tolist() == [16, 0, 16, 16]


@pytest.mark.parametrize(
    ("rows", "shape", "kind"),
    [
        (65, (16, 128), "bfloat16"),
        (33, (16, 128), "int8"),
        (1, (16, 128), "int4"),
        (1, (16, 128), "float32"),
        (1, (17, 128), "bfloat16"),
        (1, (16, 192), "bfloat16"),
    ],
)
def test_what_the_kernel_cannot_take_is_left_to_xla(rows, shape, kind):
    matrix = normal(*shape)
    weight = ops.prepare(matrix, "jax", kind) if "int" in kind else jnp.asarray(matrix, kind)
    assert not kernels_in(lambda x: linear.linear(x, weight, None, Fused()), normal(rows, shape[1]))


def test_every_plan_covers_its_matrix_and_fits_in_shared_memory():
    sides = [(n, k) for n in (16, 48, 1024, 2560, 6144, 28672, 151936) for k in (128, 9728, 2**15)]
    for shape in sides:
        for dtype, rows in (jnp.bfloat16, 8), (jnp.bfloat16, 64), (jnp.int8, 8), (jnp.int8, 64):
            plan = product.Plan.of(rows, jax.ShapeDtypeStruct(shape, dtype))
            assert (shape[0] % plan.width, plan.steps * plan.depth) == (0, shape[1])
            assert plan.stages >= min(2, plan.steps)
            held = plan.stages * (rows + plan.width) + 64 - rows
            assert held * plan.depth * jnp.dtype(dtype).itemsize + 640 * plan.width < 227 * 2**10


@pytest.mark.parametrize(
    "shape",
    [
        Shape(3, 1, 64, "bfloat16"),
        pytest.param(Shape(4, 2, 64, "bfloat16", windows=(9,)), marks=pytest.mark.real),
        pytest.param(Shape(16, 1, 128, "float16"), marks=pytest.mark.real),
    ],
    ids=["merged by XLA", "a window", "two tiles of queries"],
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


def test_a_model_uses_the_kernels_where_they_suit_and_only_on_its_gpu(model):
    fast = on_a_gpu(model, "hopper")
    assert kernels_in(logits_of, fast) == 3  # the MLP and the vocabulary have odd sizes
    expected = jax.jit(logits_of)(model)
    np.testing.assert_allclose(jax.jit(logits_of)(fast), expected, atol=0.05 * expected.std())
    assert not kernels_in(logits_of, replace(model, attention="hopper"))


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
    monkeypatch.setattr(fused, "largest_error", lambda *_: 0.0)  # attention's is tested above
    monkeypatch.setattr(checking, "quick_jit", lambda function, _: jax.jit(function))
    monkeypatch.setattr(cache, "OLDEST_JAX", ())
    (device := Gpu()).compute_capability = "9.0"
    return device


def test_they_are_the_default_on_one_h100(h100):
    assert fused.choose(None, HEADS, h100, "m") == "hopper"
    assert fused.choose(None, HEADS, h100, "m", on_a_mesh=True) == "cudnn"
    with pytest.raises(specjax.OptionError, match="not on a mesh"):
        fused.choose("hopper", HEADS, h100, "m", on_a_mesh=True)


def test_a_wrong_product_is_named_and_cudnn_takes_over(h100, monkeypatch):
    def without_its_residual(x, weight, live, how):
        return ops.linear(x, weight, live, how._replace(residual=None))

    monkeypatch.setattr(checking, "linear", without_its_residual)
    with pytest.warns(UserWarning, match="hopper does not work.*off by.*attention='cudnn'"):
        assert fused.choose(None, HEADS, h100, "m") == "cudnn"


def test_another_gpu_or_an_older_jax_is_refused_by_name(monkeypatch):
    with pytest.raises(specjax.OptionError, match="H100 or H200"):
        fused.choose("hopper", HEADS, card(compute_capability="8.9"), "m")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(specjax.OptionError, match=r"JAX 0\.11\.2"):
        fused.choose("hopper", HEADS, card(compute_capability="9.0"), "m")
