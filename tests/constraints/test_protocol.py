"""What the round does with any constraint."""

from dataclasses import dataclass, replace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import specjax
from specjax import Constraint, OptionError, Options, verify
from specjax.constraints.batch import Constrained
from specjax.draft import Lookup, Proposal
from specjax.policies import DraftPolicy
from specjax.policies.per_draft import PerDraftPolicy
from specjax.pytrees import register_distinct
from specjax.testing.table import Table
from tests.support.costs import costs
from tests.support.rollout import repeated
from tests.support.table import counter

KEY, BLOCK, MODEL = jax.random.key(0), verify.verifier("block"), counter()


@register_distinct
@dataclass(frozen=True)
class Script(Constraint):
    """Forces the token at each place, unless it is -1. Then all but 3 are allowed."""

    tokens: jax.Array

    def start(self):
        return jnp.int32(0)

    def mask(self, at):
        return jnp.where(
            self.forced(at) < 0, jnp.arange(32) != 3, jnp.arange(32) == self.forced(at)
        )

    def advance(self, at, token):
        return at + 1

    def forced(self, at):
        return self.tokens.take(at, mode="fill", fill_value=-1)


def script(*tokens):
    return Script(jnp.array(tokens))


@register_distinct
@dataclass(frozen=True)
class Recording(Table):
    """Its cache holds how many tokens its last pass read."""

    def init_cache(self, batch, capacity):
        return super().init_cache(batch, capacity), jnp.zeros(batch, jnp.int32)

    def __call__(self, tokens, positions, cache):
        logits, table = super().__call__(tokens, positions, cache[0])
        return logits, (table, (positions < specjax.PADDING).sum(-1, dtype=jnp.int32))


@register_distinct
@dataclass(frozen=True)
class Heedless(Lookup):
    """Drafts 1, 2, 3, 4 whatever the constraint, as if by chance."""

    def propose(self, state, context):
        tokens = jnp.arange(1, 5)[None]
        return Proposal(tokens, 0.5 * jax.nn.one_hot(tokens, 32) + 1 / 64, context.limits), state


@jax.jit
def one_round(target, draft, constraint, policy=None):
    options = Options(num_draft=4)
    seams = {"capacity": 16, "constraint": constraint, "policy": policy}
    state = specjax.init(KEY, target, draft, *repeated([0], 1), options, **seams)
    return specjax.step(target, draft, BLOCK, options, state)


def test_a_forbidden_draft_is_not_sent_to_the_target():
    state, info = one_round(Recording(MODEL.logits), Heedless(), script(-1))
    assert state.cache[1].tolist() == [3], "the newest token and two drafts"
    assert info.tokens[0, :3].tolist() == [1, 2, 0]


def test_a_draft_step_is_masked_once():
    with mock.patch.object(Constrained, "mask_draft", autospec=True) as mask:
        mask.side_effect = lambda self, logits, drafts, slot: logits
        jax.eval_shape(one_round.__wrapped__, MODEL, MODEL, script(-1))
    assert mask.call_count == 1


@register_distinct
@dataclass(frozen=True)
class OneStep(DraftPolicy):
    seen: jax.Array

    def should_draft(self, rows, confidence, slot, able):
        return able & (slot == 0)

    def update(self, rows, drafts, outcome):
        return replace(self, seen=jnp.stack([drafts.steps, drafts.counts], 1))


def test_forced_tokens_are_drafts_that_take_no_step():
    state, info = one_round(MODEL, MODEL, script(-1, 9, 8, 7), OneStep(jnp.zeros(2, jnp.int32)))
    assert info.tokens[0].tolist() == [1, 9, 8, 7, 8]
    assert state.policy.seen.tolist() == [[1, 4]]


def test_auto_neither_pays_for_forced_tokens_nor_credits_the_drafter_with_them():
    before = PerDraftPolicy.start(costs(2.0, 0.01, k=4))  # a step never pays
    state, info = one_round(MODEL, MODEL, script(9, 8, 7, 6), before)
    assert info.counts.accepted.tolist() == [4]
    assert float(state.policy.seconds[0] - 0.99 * before.seconds) == pytest.approx(1.04)
    assert not state.policy.accepted.any()


def test_each_prompt_has_its_own_or_none():
    each = specjax.PerPrompt([script(7, -1, -1, -1), None, script(-1, -1, -1, 20)])
    options = {"draft": MODEL, "num_draft": 1, "max_new_tokens": 4, "batch_size": 2}
    options |= {"min_new_tokens": 2, "stop_tokens": [31]}  # it has no end of its own to clash with
    outs = specjax.generate_batch(MODEL, [[0]] * 3, constraint=each, **options)
    assert [out.tokens for out in outs] == [[7, 8, 9, 10], [1, 2, 3, 4], [1, 2, 0, 20]]


class Unregistered(Script):
    pass


@register_distinct
@dataclass(frozen=True)
class Additive(Script):
    def mask(self, at):
        return jnp.where(super().mask(at), 0, -jnp.inf)


@register_distinct
@dataclass(frozen=True)
class Stuck(Script):
    def advance(self, at, token):
        return None


@pytest.mark.parametrize(
    ("model", "constraint", "named"),
    [
        (MODEL, "a+", r"specjax\.constraint"),
        (counter(vocab=8), script(1), "8 tokens"),
        (MODEL, Unregistered(jnp.array([1])), "register_dataclass"),
        (MODEL, Additive(jnp.array([1])), "float32.*needs a bool"),
        (MODEL, Stuck(jnp.array([1])), "advance must return"),
        (MODEL, [None] * 3, "one constraint or 2"),
        (MODEL, [script(1), script(1, 2)], "same shapes"),
    ],
)
def test_init_refuses_what_does_not_fit(model, constraint, named):
    with pytest.raises(OptionError, match=named):
        specjax.init(KEY, model, None, *repeated([0], 2), Options(), constraint=constraint)


def test_a_constraint_needs_something_to_compile(tiny):
    with pytest.raises(OptionError, match="json_schema or a regex"):
        specjax.constraint(tiny("llama"))


def test_a_compiled_grammar_refuses_other_end_tokens(tiny):
    constraint = specjax.constraint(tiny("llama"), regex="aaa")
    with pytest.raises(OptionError, match="leave out stop_tokens"):
        specjax.generate(tiny("llama"), "Hi", constraint=constraint, stop_tokens=[ord("a")])
