import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import OptionError, verify
from specjax.sampling import Keys
from tests.support import laws

ROWS, SLOTS, VOCAB = 40_000, 4, 8
both = pytest.mark.parametrize("rule", [verify.rejection, verify.block])


@jax.jit(static_argnums=0)
def judge_rows(rule, drafts, q, p):
    keys = jax.random.split(jax.random.key(2), len(drafts))
    return jax.vmap(rule, (0, 0, None, None))(keys, drafts, q, p)


def padded(probs, slots):
    probs = np.asarray(probs, np.float32)
    return np.pad(probs, ((0, slots - len(probs)), (0, VOCAB - probs.shape[1])))


def drawn(distributions, seed=1):
    random, tokens = np.random.default_rng(seed), np.zeros((ROWS, SLOTS), np.int32)
    for slot, probs in enumerate(distributions):
        tokens[:, slot] = random.choice(len(probs), ROWS, p=probs)
    return tokens


def judge(rule, q, p, drawn_from=None):
    """Verdicts on drafts whose slots are independent, and the first token of each output.

    Slots with no draft and impossible tokens pad every case to one shape, which compiles once.
    """
    drafts = drawn(q if drawn_from is None else drawn_from)
    kept, token = jax.device_get(judge_rows(rule, drafts, padded(q, SLOTS), padded(p, SLOTS + 1)))
    return kept, token, np.where(kept > 0, drafts[:, 0], token)


def with_noise(rule, value, monkeypatch):
    """The rule with every uniform draw fixed. It is a new function, so it is traced afresh."""
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: jnp.full(shape, value))
    return jax.jit(lambda *arrays: rule(jax.random.key(0), *arrays))


@both
def test_a_draft_that_takes_its_argmax_must_say_so(rule):
    p, argmax = [[0.6, 0.4]] * 2, [[1.0, 0.0]]
    law = laws.of_tokens(p[0])
    assert laws.p_value(judge(rule, argmax, p)[2], law) > laws.LEVEL
    assert laws.p_value(judge(rule, [[0.8, 0.2]], p, drawn_from=argmax)[2], law) < laws.LEVEL


@both
def test_a_round_that_the_target_continues_has_the_targets_joint_law(rule):
    q, p = [[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]], [[0.3, 0.3, 0.4], [0.5, 0.45, 0.05], [0.2, 0.3, 0.5]]
    kept, token, _ = (x[:, None] for x in judge(rule, q, p))
    slots = np.arange(SLOTS)
    texts = np.select([slots < kept, slots == kept], [drawn(q), token], drawn(p, seed=2))
    law = {text: np.prod(np.array(p)[range(3), text]) for text in np.ndindex(3, 3, 3)}
    assert laws.p_value(texts[:, :3], law) > laws.LEVEL


def test_coupled_accepts_nothing_from_a_slot_with_no_draft():
    p, q = np.eye(2)[[0, 0, 1]], np.array([[1.0, 0.0], [0.0, 0.0]])
    evidence = verify.Evidence(np.zeros(2, int), 1, q, p, p, greedy=True)
    verdict = jax.jit(verify.verifier("coupled"))(Keys(jax.random.key(0), 0), evidence)
    assert jax.device_get(verdict) == (1, 0)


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
    q, p = rng.dirichlet(np.full(6, 3), 4), rng.dirichlet(np.full(6, 3), 5)
    assert judge(verify.block, q, p)[0].mean() >= judge(verify.rejection, q, p)[0].mean()


@both
def test_equal_distributions_keep_everything(rule):
    p = np.random.default_rng(0).dirichlet(np.ones(5), 4)
    assert (judge(rule, p[:3], p)[0] == 3).all()


@both
def test_a_rejection_with_no_residual_still_gives_a_possible_token(rule, monkeypatch):
    rejecting = with_noise(rule, 1.0, monkeypatch)
    p = np.array([0, 0.25, 0.75, 0], np.float32)
    for q in p, p + np.spacing(p) * (p > 0):
        kept, token = jax.device_get(rejecting(np.array([1]), q[None], np.stack([p, p])))
        assert kept == 0
        assert p[token] > 0


@both
def test_noise_of_zero_does_not_accept_an_impossible_token(rule, monkeypatch):
    q, p = np.array([[0.5, 0.5]]), np.array([[0.0, 1.0]] * 2)
    assert jax.device_get(with_noise(rule, 0.0, monkeypatch)(np.array([0]), q, p)) == (0, 1)


@both
def test_a_match_after_a_mismatch_does_not_count(rule):
    kept, token, _ = judge(rule, np.eye(5)[[1, 2, 3, 4]], np.eye(5)[[1, 0, 3, 4, 2]])
    assert (kept == 1).all()
    assert (token == 0).all()


@both
def test_an_empty_draft_is_a_draw_from_the_target(rule):
    arrays = np.zeros(0, int), np.zeros((0, 3)), np.array([[0.0, 0.0, 1.0]])
    assert jax.device_get(jax.jit(rule)(jax.random.key(0), *arrays)) == (0, 2)


@both
def test_shapes_that_do_not_fit(rule):
    with pytest.raises(ValueError, match=r"k \+ 1"):
        rule(jax.random.key(0), jnp.array([0]), jnp.eye(2)[:1], jnp.eye(2)[:1])


def test_an_unknown_verifier():
    with pytest.raises(OptionError, match=r"block, rejection.*'blok'"):
        verify.verifier("blok")
