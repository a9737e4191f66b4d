"""The whole decoder, with real keys over several rounds, against exact enumeration."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import draft, testing, verify
from specjax.pytrees import register_distinct
from specjax.sampling import Keys, Purpose, draw
from specjax.testing import verifiers
from specjax.testing.table import Table, toy_model
from specjax.testing.verifiers import LENGTH, PROMPT, sample
from specjax.verify import coupled
from tests.support import laws
from tests.support.verifiers import sharing_a_program

TARGET = toy_model(0, vocab_size=3)
DRAFT = Table(TARGET.logits + 0.8 * toy_model(1, vocab_size=3).logits)


@register_distinct
@dataclass(frozen=True)
class Rejection:
    """`rejection`, with faults that can be switched on. They are traced, so all share a program."""

    forgets_the_residual: bool = False
    slightly_lenient: bool = False
    shares_its_noise: bool = False
    exact = True

    def draw(self, keys, slot, probs):
        test_key, _ = jax.random.split(keys.key(Purpose.VERIFY))
        shared = (jnp.cumsum(probs)[:-1] < jax.random.uniform(test_key, (4,))[slot]).sum()
        own = verify.verifier("rejection").draw(keys, slot, probs)
        return jnp.where(self.shares_its_noise, shared, own)

    def __call__(self, keys, evidence):
        q = evidence.draft_probs * jnp.where(self.slightly_lenient, 0.9, 1)
        kept, token = verify.verifier("rejection")(keys, evidence._replace(draft_probs=q))
        from_p = draw(jax.random.fold_in(keys.key(Purpose.VERIFY), 7), evidence.target_probs[kept])
        return verify.Verdict(kept, jnp.where(self.forgets_the_residual, from_p, token))


@register_distinct
@dataclass(frozen=True)
class Coupled(coupled.Coupled):
    one_noise_for_all: bool = False

    def draw(self, keys, slot, probs):
        length, slot = (jnp.where(self.one_noise_for_all, 0, x) for x in (keys.length, slot))
        return super().draw(Keys(keys.row, length), slot, probs)


RIGHT = {"block": verify.verifier("block"), "rejection": Rejection(), "coupled": Coupled()}
EXACT = sharing_a_program(["block", "rejection", "coupled"], exact=True)


@pytest.fixture(autouse=True)
def fewer_rows(request, monkeypatch):
    """A fifth of the usual samples still shows each fault of `test_a_wrong_sampler_fails`."""
    if not request.node.get_closest_marker("real"):
        monkeypatch.setattr(verifiers, "_ROWS", 8_000)


def fit(verifier, drafter):
    tokens = sample(TARGET, drafter, verifier, temperature=1.0).tokens
    law = laws.joint_law(TARGET, PROMPT, LENGTH, temperature=1.0)
    return laws.p_value(np.asarray(tokens)[:, len(PROMPT) :], law)


def test_the_joint_law_is_the_targets():
    testing.check_verifier("block")


@pytest.mark.real
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("name", EXACT)
def test_at_full_size_for_each_exact_verifier(name):
    testing.check_verifier(EXACT[name])


def test_plain_decoding_has_it_too():
    assert fit(RIGHT["block"], None) > laws.LEVEL


def test_so_has_a_draft_that_is_sometimes_looked_up():
    assert fit(RIGHT["block"], draft.drafter([DRAFT, draft.Lookup(2)], TARGET)) > laws.LEVEL


@pytest.mark.parametrize("name", RIGHT)
def test_a_draft_that_sometimes_gives_nan_leaves_it_unchanged(name):
    assert fit(RIGHT[name], Table(DRAFT.logits.at[:, 0, 1].set(jnp.nan))) > laws.LEVEL


def test_block_needs_the_fewest_rounds():
    block, rejection, coupled = (
        np.mean(sample(TARGET, DRAFT, verifier, temperature=1.0).counts.rounds)
        for verifier in RIGHT.values()
    )
    assert block < rejection < coupled


@pytest.mark.parametrize(
    "wrong",
    [
        Rejection(forgets_the_residual=True),
        Rejection(slightly_lenient=True),
        Rejection(shares_its_noise=True),
        Coupled(one_noise_for_all=True),
    ],
)
def test_a_wrong_sampler_fails(wrong):
    with pytest.raises(AssertionError, match="do not have the target's distribution"):
        testing.check_verifier(wrong)
