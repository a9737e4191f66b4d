import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import OptionError, Options, testing, verify
from specjax.sampling import Keys
from specjax.testing.table import toy_model
from specjax.testing.verifiers import PROMPT
from tests.support import laws
from tests.support.rollout import repeated, rollout
from tests.support.verifiers import sharing_a_program

NAMES = ["top-k:2", "lenience:0.3", "gap:0.8", "typical:0.09"]
P = np.array([[0.5, 0.25, 0.15, 0.08, 0.02, 0], [0.1, 0.2, 0.3, 0.35, 0.01, 0.04]] * 2)[:3]
Q = np.array([[0.05, 0.3, 0.1, 0.35, 0.1, 0.1], [0.15, 0.2, 0.45, 0.05, 0.05, 0.1]])
TARGET = toy_model(0, vocab_size=3)
DRAFT = toy_model(1, vocab_size=3)
each = pytest.mark.parametrize("name", NAMES)


def evidence(tokens=(0, 0), p=P, q=Q, greedy=False):
    probs = jnp.where(greedy, jax.nn.one_hot(p.argmax(-1), p.shape[-1]), p)
    drafts = jnp.asarray(tokens), jnp.int32(len(q)), jnp.asarray(q)
    return verify.Evidence(*drafts, probs, jnp.log(p), jnp.asarray(greedy))


@jax.jit
def emitted_by(rule, p, q, greedy=False):
    return rule.emitted(evidence([0] * len(q), p, q, greedy))


@jax.jit
def judge(rule, drafts, p, greedy):
    keys = Keys(jax.random.split(jax.random.key(1), len(drafts)), jnp.zeros(len(drafts), int))
    return jax.vmap(lambda keys, row: rule(keys, evidence(row, p, greedy=greedy)))(keys, drafts)


def by_the_book(name, p, q, greedy):
    entropy = -(p[p > 0] * np.log(p[p > 0])).sum()
    chance = {
        "top-k:2": p >= np.sort(p)[-2],
        "lenience:0.3": p >= 0.3 * p.max() if greedy else np.minimum(1, p / (0.3 * q)),
        "gap:0.8": p >= p.max() * np.exp(-0.8),
        "typical:0.09": p > min(0.09, 0.3 * np.exp(-entropy)),
    }
    a = q * chance[name]
    left = np.maximum((p == p.max() if greedy else p) - a, 0)
    return a + (1 - a.sum()) * left / left.sum()


@each
@pytest.mark.parametrize("greedy", [False, True])
def test_it_emits_what_it_says_and_that_is_not_p(name, greedy):
    rule, shaded = verify.verifier(name), P * [1, 1, 1.001, 1, 1, 1]
    shaded /= shaded.sum(-1, keepdims=True)  # off the thresholds
    random = np.random.default_rng(0)
    drafts = np.stack([random.choice(len(q), 40_000, p=q) for q in Q], 1)
    kept, token = jax.device_get(judge(rule, drafts, shaded, greedy))
    emitted = np.asarray(emitted_by(rule, shaded, Q, greedy))
    target_probs = np.eye(6)[shaded.argmax(-1)] if greedy else shaded
    for slot in range(2):
        tokens = np.where(kept > slot, drafts[:, slot], token)[kept >= slot]
        book = by_the_book(name, shaded[slot], Q[slot], greedy)
        np.testing.assert_allclose(emitted[slot], book, atol=1e-6)
        assert laws.p_value(tokens, laws.of_tokens(emitted[slot])) > laws.LEVEL
        assert laws.p_value(tokens, laws.of_tokens(target_probs[slot])) < laws.LEVEL
    np.testing.assert_allclose(emitted[2], target_probs[2], atol=1e-6)
    assert laws.p_value(token[kept == 2], laws.of_tokens(emitted[2])) > laws.LEVEL


@pytest.mark.parametrize("factor", [0.1, 0.5, 1.0])
def test_lenience_gives_no_token_more_often_than_p_over_l(factor):
    p, q = np.split(np.random.default_rng(0).dirichlet([0.3] * 20, 101), [51])
    emitted = np.asarray(emitted_by(verify.verifier(f"lenience:{factor}"), p, q))
    assert (emitted <= p / factor + 1e-6).all()
    assert np.allclose(emitted, p, atol=1e-6) == (factor == 1)


def test_greedy_top_1_is_exact_even_in_a_tie():
    logits = np.array([[-0.0, 0.0, -1.0], [-1.0, 2.0, 2.0], [0.0, 0.0, 0.0]], np.float32)
    p, q = np.eye(3)[logits.argmax(-1)], np.full((2, 3), 1 / 3)
    tied = verify.Evidence(np.zeros(2, int), 2, q, p, logits, greedy=True)
    np.testing.assert_allclose(jax.jit(verify.verifier("top-k:1").emitted)(tied), p, atol=1e-6)


MOST_LENIENT = sharing_a_program(
    ["top-k:9", "lenience:1e-9", "gap:99", "typical:1e-9"], exact=False
)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("name", MOST_LENIENT)
def test_the_most_lenient_rule_obeys_the_options(name, temperature):
    def texts(**options):
        given = Options(temperature=temperature, **options).checked()
        arguments = TARGET, DRAFT, MOST_LENIENT[name], given, *repeated(PROMPT, 500)
        return np.asarray(rollout(jax.random.key(0), *arguments, len(PROMPT) + 6).tokens)

    assert not (texts(logit_bias={1: -np.inf})[:, len(PROMPT) :] == 1).any()
    early = texts(stop_tokens=[2], min_new_tokens=4)[:, len(PROMPT) : len(PROMPT) + 4]
    assert not (early == 2).any()
    (greedy,) = laws.joint_law(TARGET, PROMPT, 6)
    for cut in {"top_k": 1}, {"top_p": 0.01}, {"min_p": 1.0}:
        assert (texts(**cut)[:, len(PROMPT) :] == np.array(greedy)).all()
    assert (texts()[:, len(PROMPT) :] != np.array(greedy)).any()


@pytest.mark.real
@pytest.mark.usefixtures("optimized")
def test_a_lossy_rule_keeps_the_contract():
    testing.check_verifier("top-k:2")


def test_the_decoder_counts_the_distance_and_the_true_logprobs():
    """With one draft and two tokens, only the first is lossy."""
    options = {"draft": DRAFT, "verifier": "gap:9", "temperature": 1.0, "max_new_tokens": 2}
    out = specjax.generate(TARGET, [0, 1], seed=0, **options)
    p, q = (np.asarray(jax.nn.softmax(table.logits[0, 1])) for table in (TARGET, DRAFT))
    assert out.stats.lossy
    assert out.stats.distance_per_token == pytest.approx(np.abs(p - q).sum() / 4, abs=1e-6)
    assert out.sampling_logprobs[0] == pytest.approx(np.log(q[out.tokens[0]]), abs=1e-5)
    assert out.logprobs[0] == pytest.approx(np.log(p[out.tokens[0]]), abs=1e-5)


def test_statistics_say_what_was_lossy():
    def stats(**options):
        out = specjax.generate(TARGET, [0, 1], max_new_tokens=9, **options)
        return out.stats.lossy, out.stats.distance_per_token

    def reject_all(key, tokens, q, p):
        return jnp.int32(0), p[0].argmax()

    exact, lossy = verify.Rule(reject_all, exact=True), verify.Rule(reject_all)
    assert stats(draft=DRAFT, verifier=exact, num_draft=1) == (False, 0)
    assert stats(verifier="gap:9") == (False, 0)
    assert stats(draft=DRAFT, verifier=lossy, num_draft=1) == (True, None)


def test_k_is_fixed():
    pieces = specjax.stream(TARGET, [0], draft=DRAFT, verifier="gap:9", max_new_tokens=15)
    assert [piece.accepted for piece in pieces] == [Options.num_draft] * 3
    with pytest.raises(OptionError, match='cannot be "auto"'):
        specjax.generate(TARGET, [0], draft=DRAFT, verifier="gap:9", num_draft="auto")


@pytest.mark.parametrize(
    "name",
    ["top-k", "top-k:0", "top-k:1.5", "lenience:0", "lenience:2", "gap:-1", "gap:nan", "typical:"],
)
def test_a_bad_threshold_is_refused_with_an_example(name):
    with pytest.raises(OptionError, match=f"as in {name.partition(':')[0]}:"):
        verify.verifier(name)
