import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.distill import Settings, losses, scoring, step
from specjax.distill.data import responses
from specjax.distill.data.packing import arrange, pack
from specjax.distill.data.shard import Sample
from specjax.distill.student import Student, master_weights
from tests.support.checkpoints import VOCAB
from tests.support.rollout import logits_of

LENGTH = 150


def samples(target, temperature=1.0, top=VOCAB):
    settings = Settings(temperature=temperature, top_logprobs=top, sequence_length=LENGTH)
    rng = np.random.default_rng(0)
    made = [Sample(rng.integers(256, size=60), start) for start in (1, 20, 59, 7)]
    return [responses.score(target, sample, settings) for sample in made]


def setup(tiny, name="far", temperature=1.0, **how):
    scored, draft = samples(tiny("llama"), temperature), tiny(name)
    objective = scoring.Objective(draft.config, "kl", temperature, **how)
    student = Student(master_weights(draft, VOCAB), None)
    return objective, student, pack(arrange(scored, LENGTH), LENGTH), scored


@jax.jit(static_argnums=0)
def gradient(objective, student, batch):
    def loss(weights):
        return step.evaluate(objective, student._replace(weights=weights), batch).loss

    return jnp.concatenate([g.ravel() for g in jax.grad(loss)(student.weights).values()])


def totals(sums):
    return sums.loss, sums.overlap.sum(), sums.tokens


def logprobs(model, scored, temperature=1.0, kept=True):
    logits = jnp.concatenate([logits_of(model, s.tokens)[s.start - 1 : -1] for s in scored])
    return jax.nn.log_softmax(jnp.where(kept, logits, -jnp.inf) / temperature)


@pytest.mark.parametrize(("name", "temperature"), [("far", 1.0), ("gpt2", 0.7)])
def test_packed_and_chunked_sums_are_those_of_the_decoder(tiny, name, temperature):
    objective, student, batch, scored = setup(tiny, name, temperature)
    assert batch.tokens.size > scoring.CHUNK
    log_p, log_q = (logprobs(tiny(n), scored, temperature) for n in ("llama", name))
    expected = losses.forward_kl(log_p, log_q).sum(), losses.acceptance(log_p, log_q).sum()
    np.testing.assert_allclose(
        totals(step.evaluate(objective, student, batch)), (*expected, 153), 1e-3
    )


def test_greedy_acceptance_is_the_share_of_equal_choices(tiny):
    objective, student, batch, scored = setup(tiny, temperature=0.0)
    log_p, log_q = (logprobs(tiny(name), scored) for name in ("llama", "far"))
    sums, labels = step.evaluate(objective, student, batch), log_p.argmax(-1)
    assert sums.overlap.sum() == (labels == log_q.argmax(-1)).sum()
    np.testing.assert_allclose(sums.loss, -log_q[jnp.arange(153), labels].sum(), 1e-3)


def test_a_trimmed_head(tiny):
    objective, student, batch, scored = setup(tiny)
    kept = np.arange(VOCAB) % 3 > 0
    student = student._replace(shortlist=jnp.flatnonzero(kept))
    log_p, log_q = logprobs(tiny("llama"), scored), logprobs(tiny("far"), scored, kept=kept)
    expected = losses.forward_kl(log_p, log_q).sum(), losses.acceptance(log_p, log_q).sum()
    np.testing.assert_allclose(totals(step.evaluate(objective, student, batch))[:2], expected, 1e-3)


@pytest.mark.parametrize("loss", losses.BY_NAME)
def test_masked_tokens_have_no_gradient_whatever_their_labels(loss):
    objective = scoring.Objective(None, loss, 1.0)
    logits = jax.random.normal(jax.random.key(0), (4, 9))
    columns = jnp.array([[1, 2], [-1, 3], [-1, -1], [0, 0]])
    labels = jnp.log(jnp.array([[0.6, 0.4], [0.5, 0.2], [0.5, 0.2], [jnp.nan, 0.0]]))
    response = jnp.array([True, True, True, False])
    rest = columns, labels, columns == 1, response
    found = jax.grad(lambda x: scoring._score(objective, x, *rest).loss.sum())(logits)
    assert jnp.isfinite(found).all()
    assert found[0].any()
    assert not found[3].any()


def test_remat_and_bfloat16_change_the_gradient_by_rounding_only(tiny):
    objective, student, batch, _ = setup(tiny)
    exact = gradient(objective, student, batch)
    for change, error in ({"remat": True}, 1e-5), ({"dtype": "bfloat16"}, 0.05):
        other = gradient(objective._replace(**change), student, batch)
        assert other.dtype == jnp.float32
        assert jnp.linalg.norm(other - exact) <= error * jnp.linalg.norm(exact)


def test_accumulating_is_the_same_as_one_larger_batch(tiny):
    outcomes = []
    for axis in 0, 1:
        objective, student, batch, _ = setup(tiny)
        batches = jax.tree.map(lambda x, axis=axis: np.expand_dims(x, axis), batch)
        state, sums, norm = step.train_step(objective, step.start(student), batches, 1e-3)
        outcomes.append([*totals(sums), norm, step.evaluate(objective, state.student, batch).loss])
    np.testing.assert_allclose(*outcomes, rtol=1e-4)
    assert outcomes[0][-1] < outcomes[0][0]


def test_memory_never_holds_all_the_logits(tiny):
    objective, student, _, _ = setup(tiny)
    batch = pack([samples(tiny("llama"), top=4)[:1]] * 32, 64)
    text = gradient.lower(objective, student, batch).as_text()
    assert f"<{scoring.CHUNK}x{VOCAB}xf32>" in text
    assert not any(f"<{rows}x{VOCAB}xf32>" in text for rows in ("2048", "32x64", "8x256"))
