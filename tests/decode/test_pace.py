"""`num_draft="auto"`, on costs that are given and not timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from specjax.decode.paced import paced_step

import specjax
from specjax import Options, draft, verify
from specjax.decode import pace
from specjax.generation import calibration
from specjax.testing.table import Table, random_table
from tests.support import laws
from tests.support.costs import costs
from tests.support.drafters import PeeksAtItsDraw
from tests.support.rollout import repeated
from tests.support.table import counter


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
    assert {piece.accepted for piece in pieces(sure(), sure(), costs(0.05, 0.02))[:-1]} == {7}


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


def test_idle_slots_do_not_count_against_the_last_row():
    learnt = pace.start(jax.tree.map(lambda x: jnp.stack([x] * 8), costs(0.1, 0.05)))
    last = jnp.arange(8) == 0
    wanted = pace.worth_drafting(learnt, jnp.full(8, 64), last, jnp.zeros((8, 7)), 0, last)
    assert (wanted == last).all()


TARGET = Table(1.5 * random_table(0, vocab=3).logits)
DRAFT = Table(TARGET.logits + random_table(1, vocab=3).logits)
PROMPT, ROWS = [0, 1, 2, 2, 1, 0, 1], 40_000


def fit(drafter):
    @jax.jit
    def rollout(target, drafter, given):
        options, block = Options(temperature=1.0, max_new_tokens=6), verify.verifier("block")
        prompts = repeated(PROMPT, ROWS)
        state = specjax.init(jax.random.key(0), target, drafter, *prompts, options)
        rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (ROWS, *x.shape)), given)
        return jax.lax.while_loop(
            lambda state: ~state.done.all(),
            lambda state: paced_step(target, drafter, block, options, state),
            state._replace(pace=pace.start(rows)),
        )

    state = rollout(TARGET, draft.drafter(drafter, TARGET), costs(0.001, 0.3, k=4))
    assert len(np.unique(state.counts.drafted)) > 3
    law = laws.joint_law(TARGET, PROMPT, 6, temperature=1.0)
    return laws.p_value(state.tokens[:, len(PROMPT) :], law)


@pytest.mark.parametrize("drafter", [DRAFT, [DRAFT, draft.Lookup(2)]])
@pytest.mark.usefixtures("optimized")
def test_it_stays_exact(drafter):
    assert fit(drafter) > laws.LEVEL


@pytest.mark.usefixtures("optimized")
def test_deciding_by_the_drawn_token_would_not_be():
    assert fit(PeeksAtItsDraw(DRAFT)) < laws.LEVEL
