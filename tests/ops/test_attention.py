from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from specjax import ops
from specjax.ops.caches import _write_masked, _write_scattered

HEADS, KV_HEADS = 6, 2


def attend(backend, qkv, positions, cache=None, dtype="float32", capacity=301, **heads):
    size = qkv.shape[-1] // (HEADS + 2 * KV_HEADS)
    cache = cache or ops.empty_cache(len(qkv), KV_HEADS, capacity, size, dtype, backend)
    frequencies = (100 ** -np.linspace(0, 1, size // 2)).astype(np.float32)
    qkv, positions = jnp.asarray(qkv), jnp.asarray(positions)
    return ops.attention(qkv, positions, cache, ops.Heads(size**-0.5, frequencies, **heads))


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


@pytest.mark.parametrize("window", [1, 8, 270])
def test_windows_caps_and_norms_match_and_do_not_depend_on_the_width(isa, window):
    qkv, positions = projections(1, 600), np.arange(600)[None]
    norms = (ops.Norm("rms", 1e-3, jnp.linspace(0.5, top, 10)) for top in (2, 3))
    heads = dict(zip(("q_norm", "k_norm"), norms, strict=True))
    heads |= {"window": window, "cap": 2.0, "capacity": 600}
    whole, cache = attend(isa, qkv, positions, **heads)
    np.testing.assert_allclose(whole, attend("jax", qkv, positions, **heads)[0], atol=2e-4)
    for at in 255, 256 + window - 1, 599:
        alone, _ = attend(isa, qkv[:, at : at + 1], [[at]], cache, **heads)
        np.testing.assert_array_equal(alone[0, 0], whole[0, at])


def test_padding_is_not_stored(any_backend):
    _, cache = attend(any_backend, projections(1, 2), [[ops.PADDING, 301]])
    assert not cache.keys.any()
    assert not cache.values.any()


@pytest.mark.parametrize("stale", [1e4, np.nan])
def test_what_was_rolled_back_leaves_no_trace(any_backend, stale):
    qkv, positions = projections(1, 6), np.arange(6)[None]
    expected, _ = attend(any_backend, qkv[:, :3], positions[:, :3])
    spoilt = np.concatenate([qkv[:, :2], np.full_like(qkv[:, 2:], stale)], 1)
    first, cache = attend(any_backend, spoilt, positions)
    second, _ = attend(any_backend, qkv[:, 2:3], [[2]], cache)
    np.testing.assert_allclose(np.concatenate([first[:, :2], second], 1), expected, atol=1e-5)


@pytest.mark.parametrize("last", [511, 512, 1024, 1499])
def test_a_long_cache_is_read_as_far_as_it_is_live(last):
    qkv, positions = projections(1, last + 1), np.arange(last + 1)[None]
    whole = ops.Segments(jnp.zeros_like(positions), KV_HEADS, 10, "float32")
    found, cache = attend("jax", qkv, positions, capacity=1500)
    np.testing.assert_allclose(found, attend("jax", qkv, positions, whole)[0], atol=1e-5)
    # Only a position that is never read can hold a NaN value and do no harm.
    spoilt = replace(cache, values=cache.values.at[:, :, 512:].set(np.nan))
    early, _ = attend("jax", qkv[:, :2], [[0, ops.PADDING]], spoilt)
    assert jnp.isfinite(early).all()


def test_a_tpus_write_is_the_same():
    new = projections(2, 3)[..., :8].reshape(2, 2, 3, 4).copy()
    new[0, 1, 1, 2] = np.nan
    arguments = jnp.ones((2, 2, 9, 4)), new, jnp.array([[3, 4, ops.PADDING], [9, 0, 1]])
    np.testing.assert_array_equal(_write_masked(*arguments), _write_scattered(*arguments))
