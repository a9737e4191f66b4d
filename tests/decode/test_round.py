import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import specjax
from specjax import Options, Status, verify
from specjax.testing.table import toy_model
from tests.support.rollout import logits_of, repeated, rollout
from tests.support.table import counter

KEY, BLOCK = jax.random.key(0), verify.verifier("block")
step = jax.jit(specjax.step)
start = jax.jit(functools.partial(specjax.init, capacity=128))


@pytest.mark.parametrize("name", ["llama", "near"])
def test_both_caches_hold_what_a_fresh_prefill_would(tiny, backend, name):
    target, draft = tiny("llama", backend), tiny(name, backend)
    options = Options(max_new_tokens=40, num_draft=3)
    state = specjax.init(KEY, target, draft, *repeated([5, 6, 7], 1), options)
    for _ in range(6):
        state, _ = step(target, draft, BLOCK, options, state)
    length, filled = int(state.lengths[0]), int(state.draft.filled[0])
    assert filled in (length - 2, length - 1)
    for model, cache, at in (target, state.cache, length - 1), (draft, state.draft.cache, filled):
        carried, _ = model(state.tokens[:, at : at + 1], jnp.array([[at]]), cache)
        fresh = logits_of(model, state.tokens[0, : at + 1])
        np.testing.assert_allclose(carried[0, 0], fresh[-1], atol=1e-4)


def test_each_round_adds_what_it_reports():
    target, draft, options = counter(), toy_model(1, vocab_size=32), Options(temperature=3.0)
    state = start(KEY, target, draft, *repeated([1, 2], 2), options)
    for _ in range(20):
        before, (state, info) = state.lengths, step(target, draft, BLOCK, options, state)
        before, after, tokens, info = jax.device_get((before, state.lengths, state.tokens, info))
        assert (info.committed == info.counts.accepted + 1).all()
        assert (after == before + info.committed).all()
        for row, added in enumerate(info.committed):
            assert (tokens[row, before[row] : after[row]] == info.tokens[row, :added]).all()
    assert 0 < state.counts.accepted.sum() < state.counts.drafted.sum()


def test_a_finished_row_does_not_change():
    model, options = counter(), Options(max_new_tokens=np.array([2, 30]))
    state = start(KEY, model, model, *repeated([1, 2], 2), options)
    first, _ = step(model, model, BLOCK, options, state)
    second, info = step(model, model, BLOCK, options, first)
    assert info.committed.tolist() == [0, 5]
    assert second.status.tolist() == [Status.LENGTH, Status.RUNNING]
    assert jax.tree.all(jax.tree.map(lambda a, b: (a[0] == b[0]).all(), first, second))


def test_the_state_from_init_can_be_donated():
    model, options = counter(), Options()
    state = specjax.init(KEY, model, model, *repeated([1, 2], 2), options)
    state, _ = jax.jit(specjax.step, donate_argnames="state")(model, model, BLOCK, options, state)
    assert state.tokens[0, :7].tolist() == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.real
def test_prefill_rollout_and_an_update_in_one_jit(tiny):
    policy, draft, optimizer = tiny("llama", "jax"), tiny("near", "jax"), optax.sgd(1e-3)
    options = Options(temperature=1.0, max_new_tokens=8)

    def surprise(model, tokens):
        positions = jnp.broadcast_to(jnp.arange(11), tokens.shape)
        logits, _ = model(tokens, positions, model.init_cache(*tokens.shape))
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, 2:-1], tokens[:, 3:]).sum()

    @jax.jit
    def train(policy, moments, draft, key):
        state = rollout(key, policy, draft, BLOCK, options, *repeated([5, 6, 7], 4), capacity=11)
        loss, gradient = jax.value_and_grad(surprise)(policy, state.tokens)
        updates, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(policy, updates), state, loss

    trained, state, loss = train(policy, optimizer.init(policy), draft, KEY)
    assert float(loss) == pytest.approx(-float(state.logprobs.sum()), rel=1e-4)
    assert surprise(trained, state.tokens) < loss


@pytest.mark.parametrize(
    ("tokens", "lengths", "message"),
    [
        ([[1, 2]], [0], "length must be"),
        ([[1, 2]], [3], "length must be"),
        ([[1, 99]], [2], "outside the vocabulary"),
        ([1, 2], [2], r"\[batch, width\]"),
        ([[1.0, 2.0]], [2], "integer"),
        ([[1, 2], [1]], [2, 1], "padded"),
        (["text"], [1], "token ids"),
    ],
)
def test_init_refuses_bad_prompts(tokens, lengths, message):
    with pytest.raises(specjax.PromptError, match=message):
        specjax.init(KEY, counter(), None, tokens, lengths, Options())


def test_other_slips_with_init_and_step():
    model, prompts = counter(), repeated([1], 1)
    with pytest.raises(specjax.OptionError, match=r"jax\.random\.key"):
        specjax.init(0, model, None, *prompts, Options())
    with pytest.raises(specjax.OptionError, match=r"specjax\.Options"):
        specjax.init(KEY, model, None, *prompts, {})
    state = specjax.init(jax.random.PRNGKey(0), model, None, *prompts, Options())
    with pytest.raises(specjax.OptionError, match="without a drafter"):
        specjax.step(model, model, "block", Options(), state)


def test_bad_prompts_under_jit_are_marked_and_spare_the_rest():
    tokens, lengths = jnp.array([[1, 2], [1, 99], [1, 2]]), jnp.array([0, 2, 2])
    state = rollout(KEY, counter(), None, BLOCK, Options(), tokens, lengths, capacity=5)
    assert state.status.tolist() == [Status.INVALID, Status.INVALID, Status.LENGTH]
    assert state.tokens[2].tolist() == [1, 2, 3, 4, 5]
