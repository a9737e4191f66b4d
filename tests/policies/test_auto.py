"""`num_draft="auto"`, on costs that are given and not timed."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Options, draft, verify
from specjax.generation import calibration
from specjax.policies import Rows
from specjax.policies.per_draft import PerDraftPolicy
from specjax.policies.per_round import PerRoundPolicy
from specjax.testing.table import Table, toy_model
from tests.support import laws
from tests.support.costs import costs
from tests.support.drafters import PeeksAtItsDraw
from tests.support.rollout import repeated, rollout
from tests.support.table import counter

KEY, BLOCK = jax.random.key(0), verify.verifier("block")


@pytest.fixture
def pieces(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(target, drafter, given, **options):
        monkeypatch.setattr(calibration, "measure", lambda *_: given)
        options = {"num_draft": "auto", "max_new_tokens": 400} | options
        return list(specjax.stream(target, [0], draft=drafter, **options))

    return run


def sure(stride=1):
    return Table(4 * counter(stride=stride).logits, 512)


def test_a_good_cheap_draft_runs_to_the_full_width(pieces):
    first, *rest, _ = pieces(sure(), sure(), costs(0.05, 0.02))
    assert (first.drafted, {piece.accepted for piece in rest}) == (0, {7})


def test_a_useless_draft_is_dropped_and_costs_little(pieces):
    drafted = [piece.drafted for piece in pieces(sure(), sure(3), costs(0.1, 0.05))]
    assert sum(drafted) * 0.15 < 0.03 * len(drafted)
    assert any(drafted[200:]), "it is tried again now and then"


def test_a_draft_that_costs_more_than_it_saves_is_never_run(pieces):
    assert not any(piece.drafted for piece in pieces(sure(), sure(), costs(1.1, 0.0001)))


def test_it_comes_back_from_zero_with_full_acceptance(pieces):
    """The target counts to 200, and the draft is right only from 60 on."""
    logits = 20 * np.roll(np.eye(200, dtype=np.float32), 1, axis=1)
    late = np.concatenate([np.roll(logits[:60], 5, axis=1), logits[60:]])
    target, drafter = (Table(jnp.broadcast_to(x, (200,) * 3), 512) for x in (logits, late))
    found = pieces(target, drafter, costs(0.1, 0.05), max_new_tokens=199)
    assert found[-1].completion.tokens == list(range(1, 200))
    assert sum(piece.drafted == 0 for piece in found[:60]) > 40
    assert all(piece.accepted == piece.drafted > 1 for piece in found[-5:-1])


def test_it_crosses_a_step_in_cost_that_later_drafts_repay(pieces):
    """As on plain JAX, where a pass costs by its width, whatever is live."""
    found = pieces(sure(), sure(), costs(0.01, [0.7, 0, 0, 0.3, 0, 0, 0]))
    assert found[-1].completion.stats.tokens_per_round > 6


def test_idle_rows_do_not_count_against_the_last_row():
    policy = jax.tree.map(lambda x: jnp.stack([x] * 8), PerDraftPolicy.start(costs(0.1, 0.05)))
    last = jnp.arange(8) == 0
    wanted = policy.should_draft(Rows(jnp.full(8, 64), last), jnp.zeros((8, 7)), 0, last)
    assert (wanted == last).all()


def test_one_unlucky_draft_does_not_stop_a_row_whose_neighbours_fare_well():
    policy = jax.tree.map(lambda x: jnp.stack([x] * 4), PerDraftPolicy.start(costs(0.05, 0.3)))
    accepted = policy.accepted.at[1:, 0, 0].set(4.5)
    policy = replace(policy, steps=jnp.array([1.0, 5, 5, 5]), accepted=accepted)
    for running, drafts in (jnp.ones(4, bool), True), (jnp.arange(4) == 0, False):
        rows = Rows(jnp.full(4, 64), running)
        assert policy.should_draft(rows, jnp.zeros((4, 7)), 0, running)[0] == drafts


def test_a_users_loop_with_it_does_what_generate_does():
    target, prompt = Table(1.5 * toy_model(0, vocab_size=32).logits, 512), [0, 1, 2]
    small = Table(target.logits + 0.5 * toy_model(1, vocab_size=32).logits, 512)
    out = specjax.generate(target, prompt, draft=small, max_new_tokens=40)
    policy = specjax.auto(target, small, batch_size=1)
    options = Options(num_draft=policy.max_drafts, max_new_tokens=40)
    state = rollout(KEY, target, small, BLOCK, options, *repeated(prompt, 1), 43, policy=policy)
    assert state.tokens[0, 3:].tolist() == out.tokens
    assert (state.counts.rounds, state.counts.drafted) == (out.stats.rounds, out.stats.drafted)
    assert 0 < out.stats.accepted < out.stats.drafted < policy.max_drafts * out.stats.rounds


TARGET = Table(1.5 * toy_model(0, vocab_size=3).logits)
DRAFT = Table(TARGET.logits + toy_model(1, vocab_size=3).logits)
PROMPT, ROWS = [0, 1, 2, 2, 1, 0, 1], 10_000


def fit(drafter):
    options, prompts = Options(temperature=1.0, max_new_tokens=6), repeated(PROMPT, ROWS)
    parts = TARGET, draft.drafter(drafter, TARGET), BLOCK
    policy = PerDraftPolicy.start(costs(0.001, 0.3, k=4))
    state = rollout(KEY, *parts, options, *prompts, len(PROMPT) + 6, policy=policy)
    assert len(np.unique(state.counts.drafted)) > 3
    law = laws.joint_law(TARGET, PROMPT, 6, temperature=1.0)
    return laws.p_value(state.tokens[:, len(PROMPT) :], law)


@pytest.mark.usefixtures("all_widths")
def test_it_stays_exact_and_would_not_if_it_decided_by_the_drawn_token():
    honest, peeking = ([PeeksAtItsDraw(DRAFT, peeks), draft.Lookup(3)] for peeks in (False, True))
    assert fit(honest) > laws.LEVEL > fit(peeking)


@pytest.mark.parametrize(
    ("step", "accepted", "width"), [(0.1, 20, 15), (0.1, 0, 0), (1.1, 20, 0), (0.1, 14, 3)]
)
def test_a_gpu_chooses_the_width_that_gives_the_most_tokens_a_second(step, accepted, width):
    policy = PerRoundPolicy.start(costs(step, 0.005, k=15))
    policy = replace(policy, steps=20.0, accepted=policy.accepted.at[0, 0].set(accepted))
    rows = Rows(jnp.array([64]), jnp.array([True]))
    policy = jax.tree.map(lambda x: jnp.asarray(x)[None], policy)
    assert jax.jit(lambda p: p.choose_width(rows, p.draft_widths))(policy) == width


@pytest.mark.parametrize("kind", [PerDraftPolicy, PerRoundPolicy])
def test_the_first_round_drafts_nothing_and_learns_nothing_of_the_costs(kind):
    before, options = kind.start(costs(0.01, 0.01, k=1)).before_opening(), Options(num_draft=1)
    state = specjax.init(KEY, sure(), sure(), [[0]], [1], options, policy=before)
    state, info = jax.jit(specjax.step)(sure(), sure(), BLOCK, options, state)
    assert info.counts.drafted.tolist() == [0]
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a[0] == b).all(), state.policy, before.after_opening())
    )
