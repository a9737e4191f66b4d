"""What is built around cuDNN's kernel: a round's splits, and training's packed rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import ops
from specjax.ops import flash_decoding, flash_segments
from specjax.ops.flash_segments import FlashSegments, fastest_segments
from specjax.ops.fused import Shape
from tests.support.accelerators import Gpu, gpu, like_cudnn, on_a_gpu


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(jax, "device_put", lambda arrays, *device, **how: arrays)
    flash_segments._trial_failure.cache_clear()
    with gpu():
        yield


@pytest.mark.parametrize(("capacity", "splits"), [(512, 1), (2048, 4), (17 * 256, 17)])
def test_splits_give_attention_over_the_whole_row(capacity, splits):
    """The window hides whole splits, and one row's queries lie on both sides of a split's end."""
    assert flash_decoding.count_splits(capacity, 3 * 2) == splits
    random, lengths = np.random.default_rng(0), np.array([5, capacity // 2 + 2, capacity], np.int32)
    queries = 4 * random.standard_normal((3, 5, 6, 8), np.float32)
    keys, values = random.standard_normal((2, 3, capacity, 2, 8), np.float32)
    age = (lengths[:, None] + np.arange(-5, 0))[:, None, :, None] - np.arange(capacity)
    mask = (age >= 0) & (age < 700)
    found = jax.jit(flash_decoding.attend, static_argnums=0)(
        0.3, queries, keys, values, lengths, mask
    )
    expected = like_cudnn(queries, keys, values, mask, 0.3)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_large_batch_or_capacity_gets_longer_splits():
    count = flash_decoding.count_splits
    assert [count(8192, rows * 8) for rows in (1, 8, 64, 256)] == [16, 8, 1, 1]
    assert count(2**17, 8) == 32


def test_a_lone_token_needs_no_mask_though_its_products_are_padded(tiny, monkeypatch):
    masks = []

    def attention(scale, queries, keys, values, lengths, mask):
        masks.append(mask if mask is None else mask.shape[2])
        return queries

    monkeypatch.setattr("specjax.ops.cudnn.flash_attention", attention)
    model = on_a_gpu(tiny("llama", "jax", dtype="bfloat16"), "cudnn")
    for width in 1, 5:
        ids = jnp.arange(width)[None]
        jax.eval_shape(functools.partial(model, ids, ids), model.init_cache(1, 384))
    assert set(masks) == {None, 5}


HEADS = Shape(4, 2, 16, "bfloat16")


def test_training_takes_the_kernel_only_where_it_suits():
    assert fastest_segments(HEADS, Gpu()) is FlashSegments
    assert fastest_segments(HEADS._replace(dtype="float32"), Gpu()) is ops.Segments
    assert fastest_segments(HEADS, jax.devices("cpu")[0]) is ops.Segments


def across_sequences(*arrays, mask, implementation, **options):
    return like_cudnn(*arrays, mask=mask | True, **options)


def no_gradient_for_keys(queries, keys, values, implementation, **options):
    return like_cudnn(queries, jax.lax.stop_gradient(keys), values, **options)


@pytest.mark.parametrize("kernel", [across_sequences, no_gradient_for_keys])
def test_training_leaves_a_kernel_that_is_wrong_in_either_pass(monkeypatch, kernel):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="plain attention.*off by"):
        patch.setattr(jax.nn, "dot_product_attention", kernel)
        assert fastest_segments(HEADS, Gpu()) is ops.Segments
