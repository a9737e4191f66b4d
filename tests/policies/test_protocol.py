"""Draft policies of a user's own."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import pytest

import specjax
from specjax import OptionError, Options, verify
from specjax.generation.policies import POLICIES
from specjax.policies import DraftPolicy
from specjax.pytrees import register_distinct
from tests.support.rollout import repeated
from tests.support.table import counter

KEY, MODEL = jax.random.key(0), counter()


@register_distinct
@dataclass(frozen=True)
class Growing(DraftPolicy):
    """Takes one more step each round, but sends at most three drafts to the target."""

    steps: jax.Array

    def should_draft(self, rows, confidence, slot, able):
        return slot < self.steps  # the round itself leaves out the rows that are not able

    def num_to_verify(self, rows, drafts):
        return jnp.full_like(drafts.counts, 3)

    def update(self, rows, drafts, outcome):
        return replace(self, steps=drafts.steps + 1)


def test_each_prompt_starts_with_a_fresh_policy_that_can_be_named(monkeypatch):
    policy = Growing(jnp.int32(0))
    pieces = specjax.stream(MODEL, [0], draft=MODEL, num_draft=policy, max_new_tokens=18)
    assert [piece.drafted for piece in pieces] == [0, 1, 2, 3, 3, 3]
    monkeypatch.setitem(POLICIES, "growing", lambda *_: policy)
    options = {"draft": MODEL, "num_draft": "growing", "max_new_tokens": 6, "batch_size": 1}
    outs = specjax.generate_batch(MODEL, [[0], [9]], **options)
    assert [(out.tokens[-1], out.stats.rounds) for out in outs] == [(6, 3), (15, 3)]


@register_distinct
@dataclass(frozen=True)
class Eager(DraftPolicy):
    def num_to_verify(self, rows, drafts):
        return drafts.counts + 1


def test_only_real_drafts_are_verified_and_a_narrow_pass_holds_every_rows():
    prompts, options = (jnp.array([[1, 2, 3, 4, 5, 1, 2], list(range(7))]), [7, 7]), Options()
    state = specjax.init(KEY, MODEL, "lookup", *prompts, options, policy=Eager(verify_widths=(0,)))
    _, info = jax.jit(lambda state: specjax.step(MODEL, "lookup", "block", options, state))(state)
    assert info.counts.drafted.tolist() == [4, 0]
    assert info.committed.tolist() == [4, 1]


@register_distinct
@dataclass(frozen=True)
class ByLength(DraftPolicy):
    def choose_width(self, rows, widths):
        return jnp.array(widths)[rows.lengths[0] % 2]


def test_step_runs_the_chosen_width_within_num_draft():
    policy, options = ByLength(draft_widths=(0, 9)), Options(num_draft=3)
    state = specjax.init(KEY, MODEL, MODEL, *repeated([0, 1], 1), options, policy=policy)
    drafted = []
    for _ in range(3):
        state, info = jax.jit(specjax.step)(MODEL, MODEL, verify.verifier("block"), options, state)
        assert info.tokens.shape == (1, 4)
        drafted += info.counts.drafted.tolist()
    assert drafted == [0, 3, 3]
    assert state.tokens[0, :11].tolist() == list(range(11))


@register_distinct
@dataclass(frozen=True)
class Forgetful(DraftPolicy):
    def update(self, rows, drafts, outcome):
        return None


class Unregistered(DraftPolicy):
    pass


@pytest.mark.parametrize(
    ("policy", "verifier", "named"),
    [
        ("auto", "block", r"specjax\.auto"),
        (Unregistered(), "block", "register_dataclass"),
        (Forgetful(), "block", "update must return"),
        (DraftPolicy(), "top-k:2", "lossy"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(policy, verifier, named):
    def one_round():
        state = specjax.init(KEY, MODEL, MODEL, *repeated([1], 1), Options(), policy=policy)
        return specjax.step(MODEL, MODEL, verifier, Options(), state)

    with pytest.raises(OptionError, match=named):
        jax.eval_shape(one_round)


def test_other_slips():
    with pytest.raises(OptionError, match="batch_size"):
        specjax.auto(MODEL, MODEL, batch_size=0)
    with pytest.raises(OptionError, match=r"outside jax\.jit"):
        jax.jit(lambda: specjax.auto(MODEL, MODEL))()
    with pytest.raises(OptionError, match="Did you mean num_draft"):
        specjax.generate(MODEL, [0], policy=DraftPolicy())
    with pytest.raises(OptionError, match="lossy"):
        specjax.generate(MODEL, [0], draft=MODEL, num_draft=DraftPolicy(), verifier="top-k:2")


@register_distinct
@dataclass(frozen=True)
class OneMore(DraftPolicy):
    k: jax.Array

    def choose_width(self, rows, widths):
        return self.k[0]

    def update(self, rows, drafts, outcome):
        return replace(self, k=jnp.minimum(self.k + 1, self.max_drafts))


def test_max_drafts_is_the_same_in_a_narrow_round():
    policy = OneMore(jnp.int32(0), draft_widths=(0, 1))
    pieces = specjax.stream(MODEL, [0], draft=MODEL, num_draft=policy, max_new_tokens=5)
    assert [piece.drafted for piece in pieces] == [0, 1, 1]
