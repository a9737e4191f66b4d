"""The accelerators' attention: the TPU's kernel interpreted, and cuDNN through a stand-in."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import ops
from specjax.ops import cudnn, definition, fused, paged
from specjax.ops.caches import CacheShape
from specjax.ops.definition import Attention, Projections
from specjax.ops.fused import Shape
from tests.support.accelerators import Gpu, card, gpu, like_cudnn, tpu_interpreter

SMALL = Shape(4, 2, 16, "bfloat16", windows=(None, 1024))


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(fused.jax, "device_put", lambda arrays, device=None: arrays)
    fused._trial_failure.cache_clear()
    with gpu():
        yield Gpu()


def test_a_gpus_plain_attention_is_the_definition_across_its_pieces(device):
    assert fused.largest_error("jax", Shape(4, 2, 16, "float32", cap=1.0), device, tiles=4) < 1e-5


@pytest.mark.parametrize(
    "shape",
    [
        Shape(4, 2, 64, "bfloat16", cap=2.0, windows=(1024,)),
        pytest.param(Shape(4, 2, 128, "bfloat16"), marks=pytest.mark.real),
        pytest.param(Shape(2, 1, 256, "bfloat16"), marks=pytest.mark.real),
        pytest.param(Shape(9, 3, 64, "bfloat16"), marks=pytest.mark.real),
        pytest.param(Shape(3, 3, 80, "bfloat16"), marks=pytest.mark.real),
    ],
    ids=str,
)
def test_the_tpus_kernel_is_the_definition(shape):
    with tpu_interpreter():
        assert 0 < fused.largest_error("pallas", shape, jax.devices()[0]) < fused.TOLERANCE


def test_heads_of_64_take_no_more_room_on_a_tpu():
    cache = jax.eval_shape(lambda: ops.empty_cache(CacheShape(1, 8, 256, 64, "bfloat16"), "pallas"))
    assert cache.entries.shape == (1, 256, 8, 128)


def unguarded(parts, positions, first_bad, dtype, among=None):
    return Projections(*(x.swapaxes(1, 2).astype(dtype) for x in parts)), first_bad


@pytest.mark.parametrize("kernel", ["cudnn", pytest.param("pallas", marks=pytest.mark.real)])
def test_without_the_guard_a_rejected_nan_would_spread(device, monkeypatch, kernel):
    monkeypatch.setattr({"cudnn": cudnn, "pallas": paged}[kernel], "guard", unguarded)
    with tpu_interpreter() if kernel == "pallas" else contextlib.nullcontext():
        assert fused.largest_error(kernel, Shape(2, 2, 64, "bfloat16"), device) == np.inf


@jax.jit
def finite_after(qkv, at, cache):
    cache = cache or ops.empty_cache(CacheShape(1, 1, 8, 8, "bfloat16"), "cudnn", "gpu")
    attended, cache = cache.attend(qkv, ops.Block(at, at), Attention(0.3))
    return jnp.isfinite(attended[0]).all(-1), cache


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("part", ["key", "value"])
def test_a_bad_entry_spoils_what_follows_it_until_it_is_rolled_back(device, part, bad):
    def attend(qkv, positions, cache):
        finite, cache = finite_after(qkv, np.array([positions]), cache)
        return finite.tolist(), cache

    good = np.random.default_rng(0).normal(size=(1, 3, 3 * 8)).astype(np.float32)
    spoilt = good.copy()
    spoilt[0, 1, {"key": 8, "value": 16}[part]] = bad
    finite, cache = attend(spoilt, [0, 1, 2], None)
    assert finite == [True, False, False]
    finite, cache = attend(good, [ops.PADDING] * 3, cache)
    assert attend(good, [3, 4, 5], cache)[0] == [False] * 3
    assert attend(good, [1, 2, 3], cache)[0] == [True] * 3


def test_cudnn_is_the_definition_so_it_is_used_and_checked_only_once(device, monkeypatch):
    assert fused.choose(None, SMALL, device, "m") == "cudnn"
    monkeypatch.delattr(fused, "largest_error")
    assert fused.choose(None, SMALL, device, "m") == "cudnn"


def missing(*arrays, **options):
    raise RuntimeError("cuDNN is not detected.")


def ignores_its_mask(*arrays, mask, implementation, **options):
    return like_cudnn(*arrays, mask=None, **options)


@pytest.mark.parametrize(
    ("kernel", "cause"), [(missing, "not detected"), (ignores_its_mask, "off by")]
)
def test_one_that_does_not_is_named_and_left(device, monkeypatch, kernel, cause):
    shape = SMALL._replace(windows=(None,))
    with monkeypatch.context() as patch:
        patch.setattr(jax.nn, "dot_product_attention", kernel)
        with pytest.warns(UserWarning, match=f"m is using plain attention.*cudnn.*{cause}"):
            assert fused.choose(None, shape, device, "m") is None
        with pytest.raises(specjax.OptionError, match=f"cannot use cudnn.*{cause}"):
            fused.choose("cudnn", shape, device, "m")


@pytest.mark.parametrize(
    ("changes", "where", "cause"),
    [
        ({"size": 256}, card(compute_capability="8.0"), "up to 128, not 256"),
        ({"size": 12}, card(), "8n features up to 256, not 12"),
        ({}, card(compute_capability="7.5"), "Ampere"),
        ({}, card(compute_capability="gfx942"), "NVIDIA"),
        ({"dtype": "float32"}, card(), "bfloat16"),
        ({"cap": 50.0}, card(), "soft cap"),
        ({}, card("cpu"), "needs a GPU"),
    ],
)
def test_what_cudnn_cannot_take_is_known_without_running_it(changes, where, cause):
    assert fused.choose(None, SMALL._replace(**changes), where, "m") is None
    with pytest.raises(specjax.OptionError, match=cause):
        fused.choose("cudnn", SMALL._replace(**changes), where, "m")


def test_queries_in_chunks_give_the_same(monkeypatch):
    parts = np.random.default_rng(0).normal(size=(3, 2, 2, 101, 4)).astype("float32")

    def attend(queries, keys, values):
        at = jnp.tile(jnp.arange(101), (2, 1))
        return definition.attend_to_cache(
            queries, [keys], [values], ops.Block(at, at), Attention(1)
        )

    whole = jax.jit(lambda parts: attend(*parts))(parts)
    monkeypatch.setattr(definition, "_SCORE_BYTES", 0)
    chunked = jax.jit(lambda parts: attend(*parts))
    assert "while" in chunked.lower(parts).as_text()
    np.testing.assert_allclose(chunked(parts), whole, atol=1e-5)
