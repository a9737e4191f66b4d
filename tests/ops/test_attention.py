import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from specjax import ops
from specjax.ops.caches import CacheShape, _write_masked, _write_scattered
from specjax.ops.definition import Attention

HEADS, KV_HEADS = 6, 2


def attend(backend, qkv, positions, cache=None, **options):
    return _attend(backend, qkv, np.asarray(positions), cache, **options)


@functools.partial(jax.jit, static_argnames=("backend", "dtype", "capacity", "window"))
def _attend(backend, qkv, at, cache, dtype="float32", capacity=301, window=None):
    """With a window, the heads also have norms and a soft cap."""
    size = qkv.shape[-1] // (HEADS + 2 * KV_HEADS)
    cache = cache or ops.empty_cache(CacheShape(len(qkv), KV_HEADS, capacity, size, dtype), backend)
    how = Attention(size**-0.5, (100 ** -np.linspace(0, 1, size // 2)).astype(np.float32))
    if window:
        q_norm, k_norm = (ops.Norm("rms", 1e-3, np.linspace(0.5, top, size)) for top in (2, 3))
        how = how._replace(window=window, cap=2.0, q_norm=q_norm, k_norm=k_norm)
    return cache.attend(qkv, ops.Block(at, at), how)


def projections(batch, tokens, size=10):
    shape = batch, tokens, (HEADS + 2 * KV_HEADS) * size
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("size", [10, 64])
@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 1e-4), ("float16", 5e-3), ("bfloat16", 4e-2)]
)
def test_the_kernels_match_plain_jax(isa, size, dtype, error):
    qkv, positions = projections(2, 301, size), np.tile(np.arange(301), (2, 1))
    found, expected = attend(isa, qkv, positions, dtype=dtype), attend("jax", qkv, positions)
    np.testing.assert_allclose(found[0], expected[0], atol=error)


@pytest.mark.parametrize("window", [1, 270])
def test_windows_caps_and_norms_match_and_do_not_depend_on_the_width(isa, window):
    qkv, positions = projections(1, 600), np.arange(600)[None]
    segments = ops.Segments(np.zeros_like(positions), KV_HEADS, 10, "float32")
    whole, cache = attend(isa, qkv, positions, window=window, capacity=600)
    expected, _ = attend("jax", qkv, positions, segments, window=window)
    np.testing.assert_allclose(whole, expected, atol=2e-4)
    for at in 255, 256 + window - 1, 599:
        alone, _ = attend(isa, qkv[:, at : at + 1], [[at]], cache, window=window)
        np.testing.assert_array_equal(alone, np.asarray(whole)[:, at : at + 1])


def test_padding_is_not_stored(any_backend):
    _, cache = attend(any_backend, projections(1, 6), [[ops.PADDING, 301] * 3])
    assert not np.asarray(cache.keys).any()
    assert not np.asarray(cache.values).any()


@pytest.mark.parametrize("stale", [1e4, np.nan])
def test_what_was_rolled_back_leaves_no_trace(any_backend, stale):
    qkv, positions = projections(1, 6), np.arange(6)[None]
    expected = np.asarray(attend(any_backend, qkv, positions)[0])
    spoilt = np.concatenate([qkv[:, :2], np.full_like(qkv[:, 2:], stale)], 1)
    first, cache = attend(any_backend, spoilt, positions)
    second, _ = attend(any_backend, qkv[:, 2:3], [[2]], cache)
    np.testing.assert_allclose(np.asarray(first)[:, :2], expected[:, :2], atol=1e-5)
    np.testing.assert_allclose(second, expected[:, 2:3], atol=1e-5)


def test_a_long_cache_is_read_as_far_as_it_is_live():
    qkv, positions = projections(1, 1500), np.arange(1500)[None]
    segments = ops.Segments(np.zeros_like(positions), KV_HEADS, 10, "float32")
    expected = np.asarray(attend("jax", qkv, positions, segments)[0])
    found, cache = attend("jax", qkv, positions, capacity=1500)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    for at, prefix in (511, 512), (512, 1024), (1023, 1024), (1024, 1500):
        values = np.array(cache.values)
        values[:, :, prefix:] = np.nan  # which does no harm only if it is never read
        spoilt = replace(cache, values=values)
        found, _ = attend("jax", qkv[:, at : at + 2], [[at, ops.PADDING]], spoilt)
        np.testing.assert_allclose(np.asarray(found)[:, 0], expected[:, at], atol=1e-5)


def test_a_tpus_write_is_the_same():
    new = projections(2, 3)[..., :8].reshape(2, 2, 3, 4).copy()
    new[0, 1, 1, 2] = np.nan
    arguments = np.ones((2, 2, 9, 4), np.float32), new, np.array([[3, 4, ops.PADDING], [9, 0, 1]])
    masked, scattered = (jax.jit(write)(*arguments) for write in (_write_masked, _write_scattered))
    np.testing.assert_array_equal(masked, scattered)
