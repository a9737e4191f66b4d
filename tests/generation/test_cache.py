import copy
from dataclasses import dataclass
from unittest import mock

import jax
import pytest

import specjax
from specjax.generation.batch import DeviceBatch
from specjax.pytrees import register_distinct
from specjax.testing.table import Table, toy_model
from tests.support import checkpoints

OPTIONS = {"max_new_tokens": 20, "temperature": 1.0, "seed": 0, "repetition_penalty": 1.1}
OPTIONS["num_draft"] = 4


def turn(target, prompt, cache, **options):
    """A completion from the cache, which must be the one without it."""
    out = specjax.generate(target, prompt, cache=cache, **OPTIONS | options)
    fresh = specjax.generate(target, prompt, **OPTIONS | options)
    assert (out.tokens, out.stats.accepted) == (fresh.tokens, fresh.stats.accepted)
    return out


def test_only_what_is_new_is_read(tiny, backend):
    target, draft, cache = tiny("llama", backend), tiny("near", backend), specjax.PromptCache()
    first = turn(target, prompt := list(range(150)), cache, draft=draft)
    longer = prompt + first.tokens + [7] * 140
    prompts = {len(longer) - 141: longer, len(longer) - 1: longer, 30: prompt[:30] + [1] * 9}
    for cached, prompt in (prompts | {0: [5]}).items():
        assert turn(target, prompt, cache, draft=draft).stats.cached_tokens == cached


def test_it_grows_with_the_conversation(tmp_path):
    folder = checkpoints.write_llama(tmp_path, max_position_embeddings=600)
    target, cache = specjax.load(folder, dtype="bfloat16"), specjax.PromptCache()
    turn(target, prompt := list(range(200)) * 2, cache)
    assert turn(target, prompt + [44] * 150, cache).stats.cached_tokens >= 400
    assert turn(target, prompt, cache).stats.cached_tokens == 399


def test_other_weights_or_another_draft_start_afresh():
    one, other, cache = toy_model(0), toy_model(1), specjax.PromptCache()
    calls = [(one, other), (one, other), (other, other), (other, one)]
    outs = [turn(target, [1, 2, 3], cache, draft=draft) for target, draft in calls]
    assert [out.stats.cached_tokens for out in outs] == [0, 2, 0, 0]


@register_distinct
@dataclass(frozen=True)
class Counting(Table):
    """Its cache also counts the tokens that it has read."""

    def init_cache(self, batch, capacity):
        return super().init_cache(batch, capacity), jax.numpy.zeros(batch, int)

    def __call__(self, tokens, positions, cache):
        logits, table = super().__call__(tokens, positions, cache[0])
        return logits, (table, cache[1] + (positions < specjax.PADDING).sum(-1))


def test_a_stream_that_was_closed_leaves_its_work_and_none_is_done_twice():
    target, cache = Counting(toy_model(0).logits), specjax.PromptCache()
    pieces = specjax.stream(target, [1, 2, 3], cache=cache)
    prompt = [1, 2, 3, *next(pieces).tokens, *next(pieces).tokens, 0, 0]
    pieces.close()
    specjax.generate(target, prompt, cache=cache, max_new_tokens=5)
    assert cache._state.cache[1] == len(prompt) + 5 - 1


def test_a_batch_cannot_share_one():
    with pytest.raises(specjax.OptionError, match="one conversation"):
        specjax.generate_batch(toy_model(0), [[1], [2]], cache=specjax.PromptCache())


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_fork(tiny, fork):
    target, draft, cache = tiny("llama"), tiny("near"), specjax.PromptCache()
    turn(target, prompt := list(range(40)), cache, draft=draft)
    other = fork(cache)
    assert turn(target, [*prompt[:10], 1], other, draft=draft).stats.cached_tokens == 10
    assert turn(target, [*prompt, 2], cache, draft=draft).stats.cached_tokens == 40


@pytest.mark.parametrize("method", ["__init__", "fill", "advance", "top_logprobs"])
def test_it_works_after_a_call_that_was_interrupted(monkeypatch, method):
    target, cache = toy_model(0), specjax.PromptCache()
    turn(target, [1, 2, 3], cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DeviceBatch, method, mock.Mock(side_effect=KeyboardInterrupt))
        turn(target, [1, 2, 0, 0], cache, top_logprobs=1)
    assert turn(target, [1, 2, 3], cache).stats.cached_tokens == 2


def test_it_starts_afresh_after_a_round_that_was_cut_short_or_met_nan(monkeypatch):
    logits = toy_model(0).logits.at[:, :, 0].set(-1e9).at[0, 0].set(jax.numpy.nan)
    target, cache = Table(logits), specjax.PromptCache()

    def cut_short(batch, *_):
        batch.state.tokens.delete()
        raise KeyboardInterrupt

    with pytest.raises(specjax.NumericalError):
        turn(target, [1, 2, 0, 0], cache)
    assert turn(target, [1, 2, 3], cache).stats.cached_tokens == 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DeviceBatch, "advance", cut_short)
        turn(target, [1, 2, 3], cache)
    assert turn(target, [1, 2, 3], cache).stats.cached_tokens == 0


def test_an_abandoned_stream_does_not_overwrite_a_later_call():
    target, cache = toy_model(0), specjax.PromptCache()
    next(pieces := specjax.stream(target, [0, 0, 0], cache=cache))
    turn(target, [1, 2, 3], cache)
    pieces.close()
    assert turn(target, [1, 2, 3], cache).stats.cached_tokens == 2
