import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import OptionError, verify
from tests.support import laws

ROWS = 40_000
both = pytest.mark.parametrize("rule", [verify.rejection, verify.block])


def judge(rule, q, p, drawn_from=None, rows=ROWS):
    """Verdicts on drafts whose slots are independent, and the first token of each output."""
    q, p = jnp.asarray(q, jnp.float32), jnp.asarray(p, jnp.float32)
    source = q if drawn_from is None else jnp.asarray(drawn_from)
    drafts = jax.random.categorical(jax.random.key(1), jnp.log(source), shape=(rows, len(q)))
    keys = jax.random.split(jax.random.key(2), rows)
    kept, token = jax.jit(jax.vmap(rule, (0, 0, None, None)))(keys, drafts, q, p)
    return kept, token, jnp.where(kept > 0, drafts[:, 0], token)


def fix_noise(monkeypatch, value):
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: jnp.full(shape, value))


@both
def test_a_draft_that_takes_its_argmax_must_say_so(rule):
    p, argmax = [[0.6, 0.4]] * 2, [[1.0, 0.0]]
    law = laws.of_tokens(p[0])
    assert laws.p_value(judge(rule, argmax, p)[2], law) > laws.LEVEL
    assert laws.p_value(judge(rule, [[0.8, 0.2]], p, drawn_from=argmax)[2], law) < laws.LEVEL


def test_rejection_keeps_a_filtered_draft_as_often_as_the_two_overlap():
    rng = np.random.default_rng(0)
    q, p = laws.filtered(rng.normal(size=8), top_k=3), laws.filtered(rng.normal(size=8))
    kept, _, first = judge(verify.rejection, [q], [p, p])
    overlap = np.minimum(p, q).sum()
    assert laws.p_value(kept, laws.of_tokens([1 - overlap, overlap])) > laws.LEVEL
    assert laws.p_value(first, laws.of_tokens(p)) > laws.LEVEL


def test_block_keeps_more_on_the_example_of_sun_et_al():
    q, p = [[2 / 3, 1 / 3]] * 2, [[1 / 3, 2 / 3]] * 3
    assert judge(verify.rejection, q, p)[0].mean() == pytest.approx(10 / 9, abs=0.02)
    assert judge(verify.block, q, p)[0].mean() == pytest.approx(11 / 9, abs=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_block_keeps_at_least_as_much_as_rejection(seed):
    rng = np.random.default_rng(seed)
    q, p = rng.dirichlet(np.full(6, 3), 5), rng.dirichlet(np.full(6, 3), 6)
    assert judge(verify.block, q, p)[0].mean() >= judge(verify.rejection, q, p)[0].mean()


@both
def test_equal_distributions_keep_everything(rule):
    p = np.random.default_rng(0).dirichlet(np.ones(5), 4)
    assert (judge(rule, p[:3], p)[0] == 3).all()


@both
@pytest.mark.parametrize("ulps", [0, 1])
def test_a_rejection_with_no_residual_still_gives_a_possible_token(rule, ulps, monkeypatch):
    fix_noise(monkeypatch, 1.0)
    p = np.array([0, 0.25, 0.75, 0], np.float32)
    q = p + ulps * np.spacing(p) * (p > 0)
    kept, token = rule(jax.random.key(0), jnp.array([1]), q[None], np.stack([p, p]))
    assert kept == 0
    assert p[token] > 0


@both
def test_noise_of_zero_does_not_accept_an_impossible_token(rule, monkeypatch):
    fix_noise(monkeypatch, 0.0)
    q, p = jnp.array([[0.5, 0.5]]), jnp.array([[0.0, 1.0]] * 2)
    assert rule(jax.random.key(0), jnp.array([0]), q, p) == (0, 1)


@both
def test_a_match_after_a_mismatch_does_not_count(rule):
    drafts, choices = jnp.array([1, 2, 3, 4]), jnp.array([1, 0, 3, 4, 2])
    assert rule(jax.random.key(0), drafts, jnp.eye(5)[drafts], jnp.eye(5)[choices]) == (1, 0)


@both
def test_an_empty_draft_is_a_draw_from_the_target(rule):
    p = jnp.array([[0.0, 0.0, 1.0]])
    assert rule(jax.random.key(0), jnp.zeros(0, int), jnp.zeros((0, 3)), p) == (0, 2)


@both
def test_shapes_that_do_not_fit(rule):
    with pytest.raises(ValueError, match=r"k \+ 1"):
        rule(jax.random.key(0), jnp.array([0]), jnp.eye(2)[:1], jnp.eye(2)[:1])


def test_an_unknown_verifier():
    with pytest.raises(OptionError, match=r"block, rejection.*'blok'"):
        verify.verifier("blok")
