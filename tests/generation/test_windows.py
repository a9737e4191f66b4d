"""A sliding window's layer keeps a ring, and decodes as if it had kept everything."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import ops
from specjax.ops.caches import CacheShape
from specjax.ops.definition import Attention
from specjax.ops.ring import ring_size
from tests.support.checkpoints import write_gemma, write_llama
from tests.support.rollout import logits_of

RING = ring_size(8)
TEXT = np.random.default_rng(0).integers(256, size=2 * RING + 60).tolist()
OPTIONS = {"max_new_tokens": 30, "stop_tokens": []}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)


def assert_is_the_full_caches(model, prompt, out):
    text = np.resize([*prompt, *out.tokens], len(TEXT))
    logits = logits_of(model, text)[len(prompt) - 1 :][: len(out.tokens)]
    assert out.tokens == logits.argmax(-1).tolist()
    np.testing.assert_allclose(out.logprobs, jax.nn.log_softmax(logits).max(-1), atol=1e-4)


def test_rows_that_cross_the_rings_end_while_drafts_are_rejected(folder, backend):
    model = specjax.load(folder, backend=backend)
    prompts = [TEXT[: RING - 10], TEXT[:3], TEXT[: 2 * RING - 10], TEXT[: 2 * RING + 20], TEXT[:9]]
    outs = specjax.generate_batch(
        model, prompts, draft="lookup", num_draft=4, batch_size=2, **OPTIONS
    )
    assert sum(out.stats.drafted - out.stats.accepted for out in outs)
    for prompt, out in zip(prompts, outs, strict=True):
        assert_is_the_full_caches(model, prompt, out)


def test_a_prompt_cache_goes_back_as_far_as_the_ring_reaches(folder, backend):
    model, cache = specjax.load(folder, backend=backend), specjax.PromptCache()
    for length, cached in (100, 0), (1500, 100), (1000, 999), (700, 0):
        out = specjax.generate(model, TEXT[:length], cache=cache, **OPTIONS)
        assert out.stats.cached_tokens == cached
        assert_is_the_full_caches(model, TEXT[:length], out)


def test_a_window_that_no_position_can_reach_hides_nothing(tiny, tmp_path):
    model = specjax.load(write_llama(tmp_path, model_type="mistral", sliding_window=2**63))
    found, expected = (specjax.generate(x, "Hi", **OPTIONS) for x in (model, tiny("llama")))
    assert found.tokens == expected.tokens


def test_its_size_does_not_grow_with_the_context(folder):
    model, options = specjax.load(folder), specjax.Options()
    state = specjax.init(jax.random.key(0), model, None, [[1]], [1], options, capacity=2048)
    windowed, full = (max(x.nbytes for x in jax.tree.leaves(layer)) for layer in state.cache)
    assert windowed * 2048 == full * RING


@pytest.mark.parametrize("kernel", ["jax", "cudnn"])
def test_a_gpus_formats_agree_with_a_whole_cache(kernel, monkeypatch):
    def flash_attention(scale, queries, keys, values, lengths, mask):
        return jax.nn.dot_product_attention(
            queries, keys, values, mask=mask, scale=scale, key_value_seq_lengths=lengths
        )

    monkeypatch.setattr("specjax.ops.cudnn.flash_attention", flash_attention)
    shape, how = CacheShape(2, 1, 2048, 8, "float32"), Attention(0.3, window=8)
    caches = [ops.empty_ring(shape, 8, kernel, "gpu"), ops.empty_cache(shape, "jax")]
    attend = jax.jit(lambda cache, qkv, at: cache.attend(qkv, ops.Block(at, at), how))
    for turn in range(6):
        at = jnp.array([[290], [100]]) * turn + jnp.arange(300)[None]
        qkv = jax.random.normal(jax.random.key(turn), (2, 300, 32))
        (found, expected), caches = zip(*(attend(cache, qkv, at) for cache in caches), strict=True)
        np.testing.assert_allclose(found, expected, atol=1e-5)
