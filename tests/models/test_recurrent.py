"""Layers that undo a draft by replay, in each way that decoding goes back or shares a prefix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import PADDING
from specjax.ops import Block
from specjax.ops.delta_rule import _unit_lower_inverse
from specjax.ops.replay import UNDO
from tests.support.checkpoints import edit_tensors, write_hybrid
from tests.support.rollout import logits_of
from tests.support.training import train

TEXT = np.random.default_rng(0).integers(256, size=200).tolist()
OPTIONS = {"max_new_tokens": 40, "stop_tokens": []}


@jax.jit
def read(model, cache, start, count):
    at = start + jnp.arange(8)[None]
    return model(jnp.array(TEXT)[at], jnp.where(at < start + count, at, PADDING), cache)


@pytest.fixture
def pair(tiny):
    return tiny("hybrid"), {"draft": tiny("near hybrid"), "num_draft": 4, **OPTIONS}


def test_speculation_gives_each_row_of_a_ragged_batch_its_plain_text(pair):
    target, options = pair
    prompts = [TEXT[:1], TEXT[:7], TEXT[:150]]
    outs = specjax.generate_batch(target, prompts, **options)
    assert 0.3 < outs[2].stats.alpha < 0.95
    for prompt, out in zip(prompts, outs, strict=True):
        plain = specjax.generate(target, prompt, **OPTIONS)
        assert out.tokens == plain.tokens
        np.testing.assert_allclose(out.logprobs, plain.logprobs, atol=1e-5)


@pytest.mark.real
def test_as_its_own_draft_it_keeps_everything(tiny, backend):
    model = tiny("hybrid", backend)
    out = specjax.generate(model, TEXT[:140], draft=model, num_draft=UNDO - 1, **OPTIONS)
    assert out.stats.rounds == 2


def test_the_kernels_agree_with_the_chunks_of_plain_jax(tiny, isa):
    found, expected = (logits_of(tiny("hybrid", backend), TEXT) for backend in (isa, "jax"))
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_without_commits_it_goes_back_a_little_and_gives_nan_beyond(tiny, backend):
    model = tiny("hybrid", backend)
    expected, cache = logits_of(model, TEXT), model.init_cache(1, 64)
    for start in range(0, 48, 8):
        _, cache = read(model, cache, start, 8)
    for start in 48 - UNDO, 0:
        found = read(model, cache, start, 8)[0][0]
        np.testing.assert_allclose(found, expected[start : start + 8], atol=1e-3)
    assert np.isnan(read(model, cache, 47 - UNDO, 1)[0][0, 0]).all()


def test_padding_between_a_rows_tokens_gives_nan(tiny):
    model, at = tiny("lfm2"), jnp.array([[0, 1, PADDING, 2], [PADDING, 0, 1, PADDING]])
    logits, _ = jax.jit(type(model).__call__)(model, jnp.ones_like(at), at, model.init_cache(2, 8))
    assert np.isnan(logits[:, 1]).all(-1).tolist() == [True, False]


def test_a_nan_in_a_rejected_draft_leaves_no_trace(tmp_path, backend):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][TEXT[5]] = np.nan

    edit_tensors(write_hybrid(tmp_path), spoil)
    model = specjax.load(tmp_path, backend=backend)
    spoilt, cache = read(model, model.init_cache(1, 64), 0, 8)
    assert np.isnan(spoilt[0]).all(-1).tolist() == [False] * 5 + [True] * 3
    np.testing.assert_allclose(read(model, cache, 3, 2)[0][0, :2], spoilt[0, 3:5], atol=1e-4)


def test_a_prompt_cache_goes_on_from_the_end_and_else_starts_again(pair):
    (target, options), cache = pair, specjax.PromptCache()
    first = specjax.generate(target, TEXT[:30], cache=cache, **options)
    longer = [*TEXT[:30], *first.tokens, *TEXT[30:35]]
    for prompt, cached in (longer, 69), (longer[:50], 0):
        out = specjax.generate(target, prompt, cache=cache, **options)
        assert out.stats.cached_tokens == cached
        assert out.tokens == specjax.generate(target, prompt, **OPTIONS).tokens


def test_a_stop_inside_a_block_leaves_the_state_at_the_stop(pair):
    target, options = pair
    plain = specjax.generate(target, TEXT[:30], **OPTIONS).tokens
    for end in range(3, 9):
        cache, stopping = specjax.PromptCache(), options | {"stop_tokens": [plain[end]]}
        out = specjax.generate(target, TEXT[:30], cache=cache, **stopping)
        count = plain.index(plain[end]) + 1
        rest = specjax.generate(target, TEXT[:30] + plain[:count], cache=cache, **options)
        assert (out.finish_reason, rest.stats.cached_tokens) == ("stop", 29 + count)
        assert rest.tokens[: 40 - count] == plain[count:]


def test_samples_share_their_prompt_while_its_state_is_there(pair):
    target, options = pair
    outs = specjax.generate_batch(target, [TEXT[:150]], n=4, batch_size=3, **options)
    assert [out.stats.cached_tokens for out in outs] == [0, 149, 149, 0]
    assert {tuple(out.tokens) for out in outs} == {
        tuple(specjax.generate(target, TEXT[:150], **OPTIONS).tokens)
    }


def test_what_cannot_be_combined_is_refused(tiny, folders, tmp_path):
    model, at = tiny("lfm2", "jax"), jnp.arange(2)[None]
    with pytest.raises(specjax.OptionError, match="recurrent layers, num_draft must be at most 19"):
        specjax.generate(model, [1], draft="lookup", num_draft=UNDO)
    with pytest.raises(specjax.ModelError, match="recurrent layer cannot take a block"):
        model.read_block(Block(at, at, indices=at), model.init_cache(1, 8))
    with pytest.raises(specjax.ModelError, match="has recurrent layers, so it can draft but"):
        train(folders["llama"], folders["lfm2"], tmp_path)


def test_a_chunk_of_equal_keys_is_solved_exactly():
    inverse = _unit_lower_inverse(jnp.ones((1, 1, 61, 61)))[0, 0]
    np.testing.assert_array_equal(inverse, np.eye(61) - np.eye(61, k=-1))
