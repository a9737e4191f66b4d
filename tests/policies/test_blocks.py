"""`auto` with a block drafter, whose cost is flat, and whose confidence reads the draft before."""

import itertools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Options, verify
from specjax.policies import DraftSummary, Outcome, Rows
from specjax.policies.costs import costs_at
from specjax.policies.per_draft import PerDraftPolicy
from specjax.policies.per_round import PerRoundPolicy
from specjax.pytrees import register_distinct
from tests.support import laws
from tests.support.blocks import write_block
from tests.support.checkpoints import edit_tensors
from tests.support.costs import costs
from tests.support.rollout import logits_of, repeated, rollout

ROW = Rows(jnp.array([64]), jnp.array([True]))


def flat(*given, **options):
    return costs(*given, **options)._replace(later=np.float32(0))


def of_one_row(policy):
    return jax.tree.map(lambda x: jnp.asarray(x)[None], policy)


def summary(*confidence):
    count, chances = jnp.array([len(confidence)]), jnp.array([confidence])
    return DraftSummary(count, chances, jnp.zeros_like(chances, bool), count)


def test_a_pass_too_dear_for_one_draft_pays_for_a_block():
    for given, pays in (costs(0.9, 0.01), False), (flat(0.9, 0.01), True):
        policy = of_one_row(PerDraftPolicy.start(given))
        assert policy.should_draft(ROW, jnp.zeros((1, 7)), 0, ROW.running) == pays
        policy = of_one_row(PerRoundPolicy.start(given))
        assert policy.choose_width(ROW, policy.draft_widths) == 7 * pays


def test_slots_are_verified_while_they_are_sure_enough_and_false_confidence_is_learnt():
    policy, drafts = of_one_row(PerDraftPolicy.start(flat(0.1, 0.25, k=4))), summary(*[0.9] * 4)
    assert policy.num_to_verify(ROW, drafts) == 4
    assert policy.num_to_verify(ROW, summary(0.9, 0.9, 0.1, 1.0)) == 2
    rejected = Outcome(jnp.array([4]), jnp.array([0]), jnp.array([1]), jnp.full((1, 4), 0.1))
    after = policy.update(ROW, drafts, rejected)
    assert after.seconds - 0.99 * policy.seconds == pytest.approx(0.1 + 2)
    for _ in range(30):
        after = after.update(ROW, drafts, rejected)
    assert after.num_to_verify(ROW, drafts) == 0


@register_distinct
@dataclass(frozen=True, kw_only=True)
class Scheduler(PerDraftPolicy):
    """If it `searches`, it verifies whichever number of drafts promises the most tokens a second.

    The next slot's confidence then has a say in whether the draft that it has read is verified.
    """

    searches: bool

    def num_to_verify(self, rows, drafts):
        tokens = jnp.cumsum(jnp.cumprod(drafts.confidence, -1), -1)
        speeds = (1 + jnp.pad(tokens, ((0, 0), (1, 0)))) / costs_at(self.costs, rows.lengths)[1]
        return jnp.where(self.searches, speeds.argmax(-1), super().num_to_verify(rows, drafts))


@pytest.mark.usefixtures("optimized")
def test_the_law_is_the_targets_and_would_not_be_under_a_search_over_all_slots(tiny, tmp_path):
    """Three tokens are allowed. DSpark is sure after the first of them, and after no other."""
    prompt, allowed, temperature = [5, 6], [10, 11, 12], 3.0

    def judge_by_the_token_before(tensors):
        tensors["markov_head.markov_w1.weight"][[6, *allowed], 0] = -0.5, 4, -4, -4
        tensors["confidence_head.proj.weight"][0] = np.arange(56) == 48
        tensors["confidence_head.proj.bias"][0] = 0

    edit_tensors(write_block(tmp_path), judge_by_the_token_before)
    target, law = tiny("llama"), {}
    for text in itertools.product(range(3), repeat=3):
        logits = logits_of(target, [*prompt, *np.take(allowed, text)])[1:-1, np.array(allowed)]
        law[text] = float(
            np.prod(jax.nn.softmax(logits / temperature)[np.arange(3), np.array(text)])
        )
    bias = dict.fromkeys(allowed, 100.0)
    options = Options(temperature=temperature, max_new_tokens=4, num_draft=3, logit_bias=bias)
    parts = target, specjax.draft.drafter(specjax.load(tmp_path), target), verify.verifier("block")
    start = vars(PerDraftPolicy.start(flat(0.001, [0.45, 0.02, 0.02], k=3)))

    def fit(searches):
        policy = replace(Scheduler(**start, searches=searches), seconds=np.float32(9))
        state = rollout(
            jax.random.key(0), *parts, options, *repeated(prompt, 3000), 6, policy=policy
        )
        assert len(np.unique(state.counts.drafted)) > 3
        return laws.p_value(np.asarray(state.tokens[:, 2:5]) - allowed[0], law)

    assert fit(searches=False) > laws.LEVEL > fit(searches=True)
