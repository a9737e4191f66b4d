"""The whole decoder, with real keys over several rounds, against exact enumeration."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from specjax import draft, testing, verify
from specjax.sampling import Keys, Purpose, draw
from specjax.testing.table import Table, random_table
from specjax.testing.verifiers import LENGTH, PROMPT, sample
from tests.support import laws

pytestmark = pytest.mark.usefixtures("optimized")

TARGET = random_table(0, vocab=3)
DRAFT = Table(TARGET.logits + 0.8 * random_table(1, vocab=3).logits)


def fit(name, drafter):
    tokens = sample(TARGET, drafter, verify.verifier(name), temperature=1.0).tokens
    law = laws.joint_law(TARGET, PROMPT, LENGTH, temperature=1.0)
    return laws.p_value(tokens[:, len(PROMPT) :], law)


SLOW = [pytest.param(name, marks=pytest.mark.real) for name in ("rejection", "coupled")]


@pytest.mark.parametrize("name", ["block", *SLOW])
def test_the_joint_law_is_the_targets(name):
    testing.check_verifier(name)


def test_plain_decoding_has_it_too():
    assert fit("block", None) > laws.LEVEL


def test_so_has_a_draft_that_is_sometimes_looked_up():
    assert fit("block", draft.drafter([DRAFT, draft.Lookup(2)], TARGET)) > laws.LEVEL


@pytest.mark.parametrize("name", ["rejection", "block", "coupled"])
def test_a_draft_that_sometimes_gives_nan_leaves_it_unchanged(name):
    assert fit(name, Table(DRAFT.logits.at[:, 0, 1].set(jnp.nan))) > laws.LEVEL


def test_block_needs_the_fewest_rounds():
    block, rejection, coupled = (
        sample(TARGET, DRAFT, verify.verifier(name), temperature=1.0).counts.rounds.mean()
        for name in ("block", "rejection", "coupled")
    )
    assert block < rejection < coupled


def forgets_the_residual(key, tokens, q, p):
    kept, _ = verify.rejection(key, tokens, q, p)
    return kept, draw(jax.random.fold_in(key, 1), p[kept])


def slightly_lenient(key, tokens, q, p):
    return verify.rejection(key, tokens, 0.9 * q, p)


@jax.tree_util.register_static
@dataclass(frozen=True)
class SharesItsNoise(verify.Rule):
    def draw(self, keys, slot, probs):
        test_key, _ = jax.random.split(keys.key(Purpose.VERIFY))
        return (jnp.cumsum(probs)[:-1] < jax.random.uniform(test_key, (4,))[slot]).sum()


@jax.tree_util.register_static
@dataclass(frozen=True)
class OneNoiseForAll(type(verify.verifier("coupled"))):
    def draw(self, keys, slot, probs):
        return super().draw(Keys(keys.row, 0), 0, probs)


@pytest.mark.parametrize(
    "wrong",
    [
        verify.Rule(forgets_the_residual, exact=True),
        verify.Rule(slightly_lenient, exact=True),
        SharesItsNoise(verify.rejection, exact=True),
        OneNoiseForAll(),
    ],
)
def test_a_wrong_sampler_fails(wrong):
    with pytest.raises(AssertionError, match="do not have the target's distribution"):
        testing.check_verifier(wrong)
