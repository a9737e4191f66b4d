"""`auto` with trees allowed, on costs that are given and not timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Options, draft, verify
from specjax.generation import calibration, tree_timing
from specjax.models import as_target
from specjax.policies import Outcome, Rows
from specjax.policies.per_draft import PerDraftPolicy
from specjax.policies.per_round import PerRoundPolicy
from specjax.testing.table import Table
from tests.decode.test_trees import DRAFT, START, TARGET
from tests.support import laws
from tests.support.costs import costs, tree_costs
from tests.support.rollout import repeated, rollout
from tests.support.table import counter

SHAPES, ROWS = PerRoundPolicy.trees_for(15, 15), Rows(jnp.array([64]), jnp.array([True]))


@jax.jit
def choices(policy, chain_rate, tree_rate):
    """Over 300 rounds, in which each level of a chain or of a tree is kept at a set rate."""

    def one_round(policy, key):
        chosen = policy.choose_tree(ROWS)

        def outcome(depth, rate):
            kept = jnp.cumprod(jax.random.uniform(key, (depth,)) < rate).sum()[None]
            return Outcome(jnp.array([depth]), kept, kept + 1, None)

        trees = [
            lambda s=s: policy.after_tree(ROWS, s, outcome(s[1], tree_rate)).trees for s in SHAPES
        ]
        chain = policy.trees.after_chain(outcome(7, chain_rate))
        record = jax.lax.switch(chosen, [lambda: chain, *trees])
        return type(policy)(**vars(policy) | {"trees": record}), chosen

    return jax.lax.scan(one_round, policy, jax.random.split(jax.random.key(0), 300))[1]


@pytest.mark.parametrize(
    ("seconds", "chain_rate", "tree_rate", "favourite"),
    [
        ([1.1, 1.12, 1.2], 0.7, 0.8, 3),
        ([1.1, 1.12, 2.0], 0.6, 0.85, 2),
        ([1.1, 2.0, 2.0], 0.6, 0.8, 1),
        ([2.0, 3.0, 3.5], 0.7, 0.8, 0),
        ([1.15, 1.2, 1.3], 0.7, 0.4, 0),
        ([1.1, 1.12, 1.2], 0.98, 0.99, 0),
        ([1.1, 1.12, 1.2], 0.0, 0.0, 0),
    ],
)
def test_it_settles_on_the_form_that_pays(seconds, chain_rate, tree_rate, favourite):
    policy = PerRoundPolicy.start(costs(0.02, 0.005, k=15))
    policy = policy.with_trees(SHAPES, tree_costs(seconds, SHAPES))
    policy = jax.tree.map(lambda x: jnp.asarray(x)[None], policy)
    found = np.asarray(choices(policy, chain_rate, tree_rate))
    assert (found == favourite).mean() > 0.8
    assert not found[100:].all(), "chains are still tried"


@pytest.mark.real
def test_generate_takes_up_trees_where_the_second_guess_is_right(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    target, swapped = counter(context_length=512), (np.arange(32) % 3 == 0)[None, :, None]
    small = Table(2 * target.logits + 2.1 * swapped * counter(stride=7).logits, 512)
    chains, trees = (
        specjax.generate(target, [0], draft=small, tree=size, max_new_tokens=300)
        for size in (0, 15)
    )
    assert trees.tokens == chains.tokens
    assert trees.stats.tokens_per_round > 1.5 * chains.stats.tokens_per_round
    assert len(list(tmp_path.rglob("*.json"))) == 2
    monkeypatch.delattr(calibration, "measure_trees")  # they are stored now
    assert specjax.auto(target, small, tree=15).tree_shapes == ((7, 3), (15, 7))


@pytest.mark.real
@pytest.mark.usefixtures("optimized")
def test_chains_and_trees_in_turn_stay_exact():
    class InTurn(PerDraftPolicy):
        def choose_tree(self, rows):
            return self.trees.in_a_row.max() ^ 1

    specjax.pytrees.register_distinct(InTurn)
    policy = InTurn.start(costs(0.01, 0.01, k=2)).with_trees(((4, 2),), tree_costs(1, [0]))
    options = Options(temperature=1.0, max_new_tokens=6, num_draft=2, tree=4)
    parts = TARGET, draft.drafter(DRAFT, TARGET), verify.verifier("block"), options
    state = rollout(jax.random.key(0), *parts, *repeated(START, 20_000), 24, policy=policy)
    assert (state.policy.trees.judged > 0).all() and (state.policy.trees.tree_predicted > 0).all()
    law = laws.joint_law(TARGET, START, 6, temperature=1.0)
    assert laws.p_value(state.tokens[:, len(START) : len(START) + 6], law) > laws.LEVEL


@pytest.mark.real
def test_trees_are_timed_at_each_context(tiny):
    target = as_target(tiny("llama"))
    given = draft.drafter(tiny("near"), target), 2, np.array([8, 100]), ((3, 1), (7, 3))
    seconds = tree_timing.measure_trees(target, *given)
    assert seconds.shape == (2, 2)
    assert (seconds > 0).all()
