import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import entropy

from specjax.distill import Settings, losses, step
from specjax.distill.data import responses
from specjax.distill.data.packing import Batch, assign_rows, pack
from specjax.distill.data.shard import Sample
from specjax.distill.objective import CHUNK, Labels, Objective, compare, compare_logits
from specjax.distill.students import ModelStudent
from specjax.placement import Placement
from tests.support.checkpoints import VOCAB
from tests.support.rollout import logits_of

LENGTH = 150


def samples(target, temperature=1.0, top=VOCAB):
    settings = Settings(temperature=temperature, top_logprobs=top, sequence_length=LENGTH)
    rng = np.random.default_rng(0)
    made = [Sample(rng.integers(256, size=60), start) for start in (1, 20, 59, 7)]
    return responses.score(target, made, settings)


def setup(tiny, name="far", temperature=1.0, mesh=None, **how):
    scored, draft = samples(tiny("llama"), temperature), tiny(name)
    objective = Objective(draft.config, Placement.on(mesh), "kl", temperature, **how)
    parameters = ModelStudent(draft, tiny("llama"), Settings()).initial_parameters(None)
    return objective, parameters, pack(assign_rows(scored, LENGTH), LENGTH), scored


def update(tiny, axis=0, **how):
    """Two steps of a one-layer draft on two rows: one pass of both, or with `axis=1` one each."""
    objective, parameters, batch, _ = setup(tiny, "gpt2", **how)
    batches = jax.tree.map(lambda x: np.expand_dims(x, axis), batch)
    batches = step.put_batch(batches, objective.placement)
    state, seen = step.initial_state(parameters, objective), []
    for _ in range(2):
        state, sums, norm = step.train_step(objective, state, batches, 1e-3)
        seen.append([*totals(sums), norm])
    return state, np.array(seen)


def totals(sums):
    return sums.loss, sums.overlap.sum(), sums.tokens


def logprobs(model, scored, temperature=1.0, kept=True):
    logits = np.concatenate(
        [np.array(logits_of(model, s.tokens))[s.start - 1 : -1] for s in scored]
    )
    return jax.nn.log_softmax(np.where(kept, logits, -np.inf) / temperature)


@pytest.mark.parametrize(
    ("name", "temperature", "trimmed"), [("far", 1.0, False), ("gpt2", 0.7, True)]
)
def test_packed_and_chunked_sums_are_those_of_the_decoder(tiny, name, temperature, trimmed):
    objective, parameters, batch, scored = setup(tiny, name, temperature)
    assert batch.tokens.size > CHUNK
    kept = np.arange(VOCAB) % 3 > 0 if trimmed else True
    parameters = parameters._replace(shortlist=np.flatnonzero(kept) if trimmed else None)
    log_p = logprobs(tiny("llama"), scored, temperature)
    log_q = logprobs(tiny(name), scored, temperature, kept)
    expected = [jax.jit(f)(log_p, log_q).sum() for f in (losses.forward_kl, losses.acceptance)]
    found = totals(step.evaluate(objective, parameters, batch))
    np.testing.assert_allclose(found, (*expected, 153), 1e-3)


def test_greedy_acceptance_is_the_share_of_equal_choices(tiny):
    objective, parameters, batch, scored = setup(tiny, temperature=0.0)
    log_p, log_q = (np.array(logprobs(tiny(name), scored)) for name in ("llama", "far"))
    sums, labels = step.evaluate(objective, parameters, batch), log_p.argmax(-1)
    assert sums.overlap.sum() == (labels == log_q.argmax(-1)).sum()
    np.testing.assert_allclose(sums.loss, -log_q[np.arange(153), labels].sum(), 1e-3)


def test_the_other_tokens_are_one_outcome_and_the_next_token_is_the_one_accepted(tiny):
    """p is (0.5, 0.2) on tokens 0 and 1. The text goes on with token 0, and then with token 3."""
    q, top = np.array([0.25, 0.5, 0.15, 0.1]), np.ones((1, 3, 1), int)
    tokens, response = np.array([[1, 0, 3]]), np.array([[True, True, False]])
    batch = Batch(tokens, None, None, response, top * [0, 1], top * np.log([0.5, 0.2]))
    objective, labels = Objective(tiny("far").config, Placement.on(), "kl", 1.0), Labels.of(batch)
    found = jax.jit(lambda x: compare(objective, x, jnp.eye(4), False, labels))(top * np.log(q))
    assert found.loss == pytest.approx(2 * entropy([0.5, 0.2, 0.3], [0.25, 0.5, 0.25]), rel=1e-5)
    expected = [0.7, 0.7, 0], [0.25 / 0.5, 0.25 / 0.3, 0]
    np.testing.assert_allclose(np.squeeze(found[1:]), expected, rtol=1e-5)


def test_the_gradient_taken_chunk_by_chunk_is_that_of_all_the_logits(tiny):
    objective, _, batch, _ = setup(tiny)
    rng, labels = np.random.default_rng(0), Labels.of(batch)
    states, head = (rng.standard_normal((*n, 8), np.float32) for n in (batch.tokens.shape, [VOCAB]))

    def whole(states, head):
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), labels)
        return 3 * compare_logits(objective, states.reshape(-1, 8) @ head.T, flat).loss

    def chunked(states, head):
        return 3 * compare(objective, states, head, True, labels).loss

    found, expected = (jax.jit(jax.grad(f, (0, 1)))(states, head) for f in (chunked, whole))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_a_shared_opening_takes_less_room_and_changes_no_sum(tiny):
    objective, parameters, _, _ = setup(tiny)
    rng, settings = np.random.default_rng(1), Settings(top_logprobs=VOCAB, sequence_length=LENGTH)
    made = [Sample(np.r_[np.arange(30), rng.integers(256, size=30)], n) for n in (28, 31, 40, 59)]
    scored, sums = responses.score(tiny("llama"), made, settings), []
    for share in False, True:
        rows = assign_rows(scored, LENGTH, share)
        assert [len(row) for row in rows] == ([3, 1] if share else [2, 2])
        sums.append(totals(step.evaluate(objective, parameters, pack(rows, LENGTH, share))))
    np.testing.assert_allclose(*sums, rtol=1e-4)


def test_masked_tokens_have_no_gradient_whatever_their_labels():
    logits = np.random.default_rng(0).standard_normal((4, 9), np.float32)
    columns = np.array([[1, 2], [-1, 3], [-1, -1], [0, 0]])
    labels = np.log([[0.6, 0.4], [0.5, 0.2], [0.5, 0.2], [np.nan, 1.0]])
    rest = Labels(np.array([True, True, True, False]), columns, labels, columns == 1)

    def each_loss(x):
        objectives = {name: Objective(None, None, name, 1.0) for name in losses.BY_NAME}
        return {n: compare_logits(o, x, rest).loss for n, o in objectives.items()}

    for name, found in jax.device_get(jax.jit(jax.jacrev(each_loss))(logits)).items():
        assert np.isfinite(found).all() and found[0].any() and not found[3].any(), name


def test_a_step_lowers_the_loss_whether_accumulated_recomputed_or_in_bfloat16(tiny):
    def momentum(state):
        return np.concatenate([np.ravel(x) for x in state.moments[1].mu.values()])

    state, seen = update(tiny)
    assert seen[1, 0] < seen[0, 0]
    for how, error in ({"axis": 1, "remat": True}, 1e-4), ({"dtype": "bfloat16"}, 0.05):
        other, found = update(tiny, **how)
        np.testing.assert_allclose(found, seen, rtol=error)
        assert all(w.dtype == jnp.float32 for w in other.student.weights.values())
        distance = np.linalg.norm(momentum(other) - momentum(state))
        assert 0 < distance <= error * np.linalg.norm(momentum(state))


def test_memory_never_holds_all_the_logits(tiny):
    objective, parameters, _, _ = setup(tiny, "gpt2")
    batch = jax.tree.map(lambda x: x[None], pack([samples(tiny("llama"), top=4)[:1]] * 32, 64))
    state = step.state_shapes(parameters, objective)
    text = step.train_step.lower(objective, state, batch, 1e-3).as_text()
    assert f"<{CHUNK}x{VOCAB}xf32>" in text
    assert not any(f"<{rows}x{VOCAB}xf32>" in text for rows in ("2048", "32x64", "8x256"))
