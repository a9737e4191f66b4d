"""The whole decoder, with real keys over several rounds, against exact enumeration."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from specjax import Options, verify
from specjax.sampling import Purpose, draw
from tests.support import laws
from tests.support.rollout import repeated, rollout
from tests.support.table import Table, random_table

PROMPT, LENGTH, ROWS = [1, 2], 6, 60_000
TARGET = random_table(0, vocab=3)
DRAFT = Table(TARGET.logits + 0.8 * random_table(1, vocab=3).logits)


def sample(verifier, draft=DRAFT, **settings):
    options = Options(max_new_tokens=LENGTH, num_draft=4, **settings)
    prompts = repeated(PROMPT, ROWS)
    return rollout(jax.random.key(0), TARGET, draft, verifier, options, *prompts, capacity=8)


def fit(verifier, draft=DRAFT, **settings):
    tokens = sample(verifier, draft, **settings).tokens[:, len(PROMPT) :]
    return laws.p_value(tokens, laws.joint_law(TARGET, PROMPT, LENGTH, **settings))


@pytest.mark.parametrize("name", ["rejection", "block"])
@pytest.mark.parametrize("filters", [(1.0, 0, 1.0), (0.7, 2, 1.0), (1.5, 0, 0.8), (2.0, 2, 0.6)])
def test_the_joint_law_is_the_targets(name, filters):
    settings = dict(zip(["temperature", "top_k", "top_p"], filters, strict=True))
    assert fit(verify.verifier(name), **settings) > laws.LEVEL


def test_plain_decoding_has_it_too():
    assert fit(verify.verifier("block"), draft=None, temperature=1.0) > laws.LEVEL


@pytest.mark.parametrize("name", ["rejection", "block"])
def test_a_draft_that_sometimes_gives_nan_leaves_it_unchanged(name):
    draft = Table(DRAFT.logits.at[:, 0, 1].set(jnp.nan))
    assert fit(verify.verifier(name), draft, temperature=1.0, top_k=0, top_p=1.0) > laws.LEVEL


def test_block_needs_fewer_rounds():
    block, rejection = (
        sample(verify.verifier(name), temperature=1.0).counts.rounds.mean()
        for name in ("block", "rejection")
    )
    assert block < rejection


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


@pytest.mark.parametrize(
    "wrong",
    [
        verify.Rule(forgets_the_residual),
        verify.Rule(slightly_lenient),
        SharesItsNoise(verify.rejection),
    ],
)
def test_a_wrong_sampler_fails(wrong):
    assert fit(wrong, temperature=1.0) < laws.LEVEL
