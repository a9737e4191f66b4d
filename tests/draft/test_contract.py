"""Every drafter through the one contract, which faulty parts must fail."""

from dataclasses import dataclass

import jax.numpy as jnp
import pytest

import specjax
from specjax import testing
from specjax.draft import Lookup
from specjax.draft.model import ModelDrafter
from specjax.pytrees import register_distinct
from specjax.testing.table import Table, random_table
from tests.support.drafters import PeeksAtItsDraw

TARGET, DRAFT = (random_table(seed, vocab=6, context_length=128) for seed in (0, 1))
DRAFTERS = {"model": DRAFT, "model and lookup": [DRAFT, "lookup"]}


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_drafter_passes(name):
    testing.check_drafter(DRAFTERS[name], TARGET)


@pytest.mark.real
def test_with_the_coupled_verifier():
    testing.check_drafter(DRAFTERS["model and lookup"], TARGET, verifier="coupled")


@pytest.mark.real
def test_with_text_and_a_sliding_window_of_8(tiny):
    testing.check_drafter([tiny("near"), Lookup(2)], tiny("gemma"), verifier="rejection")


@pytest.mark.parametrize("name", ["gpt2", "gemma"])
def test_loaded_models_pass(tiny, backend, name):
    testing.check_model(tiny(name, backend), tolerance=1e-3 if backend == "jax" else 1e-6)


@pytest.mark.parametrize("name", DRAFTERS)
def test_at_the_end_of_the_context(name):
    """The shapes are those of `check_drafter`, whose programs it shares."""
    prompts = [[1, 2] * 55, [3, 1, 2] * 41, [5] * 127]
    options = {"num_draft": 4, "batch_size": 3, "max_new_tokens": 500}
    outs = specjax.generate_batch(TARGET, prompts, draft=DRAFTERS[name], **options)
    plain = specjax.generate_batch(TARGET, prompts, **options)
    assert [out.tokens for out in outs] == [out.tokens for out in plain]
    assert [len(out.tokens) for out in outs] == [18, 5, 1]
    assert {out.finish_reason for out in outs} == {"length"}


@register_distinct
@dataclass(frozen=True)
class ArgmaxWithSoftmax(ModelDrafter):
    def propose(self, state, context):
        def sample(*arguments):
            probs = context.sample(*arguments)[1]
            return probs.argmax(-1), probs

        return super().propose(state, context._replace(sample=sample))


@register_distinct
@dataclass(frozen=True)
class NeverCatchesUp(ModelDrafter):
    def propose(self, state, context):
        return super().propose(state._replace(filled=context.lengths - 1), context)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (ArgmaxWithSoftmax, "not drawn from"),
        (NeverCatchesUp, "misses committed tokens"),
        (PeeksAtItsDraw, "before drawing"),
    ],
)
def test_a_faulty_drafter_fails(wrong, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_drafter(wrong(DRAFT), TARGET)


@register_distinct
@dataclass(frozen=True)
class NeverRollsBack(Table):
    def __call__(self, tokens, positions, cache):
        logits, written = super().__call__(tokens, positions, cache)
        return logits, jnp.where(cache > 0, cache, written)


def test_a_faulty_model_fails():
    testing.check_model(TARGET)
    with pytest.raises(AssertionError, match="differ"):
        testing.check_model(NeverRollsBack(TARGET.logits))
