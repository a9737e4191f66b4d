import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import OptionError, Options, testing, verify
from specjax.sampling import Keys
from specjax.testing.table import Table, random_table
from specjax.testing.verifiers import PROMPT, sample
from tests.support import laws
from tests.support.rollout import repeated, rollout

NAMES = ["top-k:2", "lenience:0.3", "gap:0.8", "typical:0.09"]
P = np.array([[0.5, 0.25, 0.15, 0.08, 0.02, 0], [0.1, 0.2, 0.3, 0.35, 0.01, 0.04]] * 2)[:3]
Q = np.array([[0.05, 0.3, 0.1, 0.35, 0.1, 0.1], [0.15, 0.2, 0.45, 0.05, 0.05, 0.1]])
TARGET = random_table(0, vocab=3)
DRAFT = random_table(1, vocab=3)
each = pytest.mark.parametrize("name", NAMES)


def evidence(tokens=(0, 0), p=P, q=Q, greedy=False):
    probs = jax.nn.one_hot(p.argmax(-1), p.shape[-1]) if greedy else jnp.asarray(p)
    drafts = jnp.asarray(tokens), jnp.int32(len(q)), jnp.asarray(q)
    return verify.Evidence(*drafts, probs, jnp.log(p), jnp.asarray(greedy))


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
    rule, rows, shaded = verify.verifier(name), 40_000, P * [1, 1, 1.001, 1, 1, 1]
    shaded /= shaded.sum(-1, keepdims=True)  # off the thresholds
    drafts = jax.random.categorical(jax.random.key(0), jnp.log(Q), shape=(rows, 2))
    keys = Keys(jax.random.split(jax.random.key(1), rows), jnp.zeros(rows, jnp.int32))
    judge = jax.vmap(lambda keys, tokens: rule(keys, evidence(tokens, shaded, greedy=greedy)))
    kept, token = map(np.asarray, jax.jit(judge)(keys, drafts))
    given = evidence(p=shaded, greedy=greedy)
    emitted = np.asarray(rule.emitted(given))
    for slot in range(2):
        tokens = np.where(kept > slot, drafts[:, slot], token)[kept >= slot]
        book = by_the_book(name, shaded[slot], Q[slot], greedy)
        np.testing.assert_allclose(emitted[slot], book, atol=1e-6)
        assert laws.p_value(tokens, laws.of_tokens(emitted[slot])) > laws.LEVEL
        assert laws.p_value(tokens, laws.of_tokens(given.target_probs[slot])) < laws.LEVEL
    np.testing.assert_allclose(emitted[2], given.target_probs[2], atol=1e-6)
    assert laws.p_value(token[kept == 2], laws.of_tokens(emitted[2])) > laws.LEVEL


@pytest.mark.parametrize("factor", [0.1, 0.5, 1.0])
def test_lenience_gives_no_token_more_often_than_p_over_l(factor):
    p, q = np.split(np.random.default_rng(0).dirichlet([0.3] * 20, 101), [51])
    emitted = verify.verifier(f"lenience:{factor}").emitted(evidence([0] * 50, p, q))
    assert (emitted <= p / factor + 1e-6).all()
    assert np.allclose(emitted, p, atol=1e-6) == (factor == 1)


def test_greedy_top_1_is_exact_even_in_a_tie():
    tied = Table(jnp.round(TARGET.logits))
    plain, lossy = (sample(tied, d, verify.verifier("top-k:1")) for d in (None, DRAFT))
    assert (plain.tokens == lossy.tokens).all()
    assert not lossy.counts.distance.any()


OTHERS = [
    pytest.param(n, marks=pytest.mark.real) for n in ("lenience:1e-9", "gap:99", "typical:1e-9")
]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("name", ["top-k:9", *OTHERS])
def test_the_most_lenient_rule_obeys_the_options(name, temperature):
    def texts(**options):
        given = Options(temperature=temperature, **options).checked()
        arguments = TARGET, DRAFT, verify.verifier(name), given, *repeated(PROMPT, 500)
        return rollout(jax.random.key(0), *arguments, len(PROMPT) + 6).tokens

    assert not (texts(logit_bias={1: -np.inf})[:, len(PROMPT) :] == 1).any()
    early = texts(stop_tokens=[2], min_new_tokens=4)[:, len(PROMPT) : len(PROMPT) + 4]
    assert not (early == 2).any()
    (greedy,) = laws.joint_law(TARGET, PROMPT, 6)
    for cut in {"top_k": 1}, {"top_p": 0.01}, {"min_p": 1.0}:
        assert (texts(**cut)[:, len(PROMPT) :] == np.array(greedy)).all()
    assert (texts()[:, len(PROMPT) :] != np.array(greedy)).any()


@pytest.mark.real
@each
@pytest.mark.usefixtures("optimized")
def test_it_keeps_the_contract(name):
    testing.check_verifier(name)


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

    assert stats(draft=DRAFT, num_draft=4) == stats(verifier="gap:9") == (False, 0)
    assert stats(draft=DRAFT, verifier=verify.Rule(verify.block)) == (True, None)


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
