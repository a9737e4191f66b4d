"""Every drafter through the one contract, which faulty parts must fail."""

from dataclasses import dataclass

import jax.numpy as jnp
import pytest

import specjax
from specjax import testing
from specjax.draft import Lookup
from specjax.draft.model import ModelDrafter
from specjax.ops import Block
from specjax.pytrees import register_distinct
from specjax.testing.table import Table, toy_model
from tests.support.table import Recurrent

TARGET, DRAFT = (toy_model(seed, vocab_size=6) for seed in (0, 1))
BOTH = [DRAFT, "lookup"]
"""Some rounds draft with the model and some with lookup, so one program checks the two."""


def test_a_model_with_lookup_passes():
    testing.check_drafter(BOTH, TARGET)


@pytest.mark.real
def test_a_model_alone_passes_with_the_coupled_verifier():
    testing.check_drafter(DRAFT, TARGET, verifier="coupled")


@pytest.mark.real
def test_with_text_and_a_sliding_window_of_8(tiny):
    testing.check_drafter([tiny("near"), Lookup(2)], tiny("gemma"), verifier="rejection")


@pytest.mark.real
@pytest.mark.parametrize(("target", "draft"), [("hybrid", "near hybrid"), ("lfm2", "lfm2")])
def test_with_recurrent_layers_and_experts_on_both_sides(tiny, backend, target, draft):
    testing.check_drafter([tiny(draft, backend), Lookup(2)], tiny(target, backend))


@pytest.mark.parametrize("name", ["gpt2", "gemma", "gemma4", "hybrid", "lfm2", "olmo"])
def test_loaded_models_pass(tiny, backend, name):
    testing.check_model(tiny(name, backend), length=48, tolerance=1e-3 * (backend == "jax"))


@pytest.mark.real
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("name", ["gemma4", "hybrid", "lfm2", "olmo"])
def test_xlas_optimisations_change_no_bit_between_widths(tiny, isa, name):
    testing.check_model(tiny(name, isa), length=49, tolerance=0)


def test_at_the_end_of_the_context():
    """The shapes are those of `check_drafter`, whose programs it shares."""
    prompts = [[1, 2] * 55, [3, 1, 2] * 41, [5] * 127]
    options = {"num_draft": 4, "batch_size": 3, "max_new_tokens": 500}
    outs = specjax.generate_batch(TARGET, prompts, draft=BOTH, **options)
    plain = specjax.generate_batch(TARGET, prompts, **options)
    assert [out.tokens for out in outs] == [out.tokens for out in plain]
    assert [len(out.tokens) for out in outs] == [18, 5, 1]
    assert {out.finish_reason for out in outs} == {"length"}


@register_distinct
@dataclass(frozen=True)
class Faulty(ModelDrafter):
    """Its faults are traced, so that all share a program."""

    argmax_with_softmax: bool = False
    never_catches_up: bool = False
    peeks_at_its_draw: bool = False

    def propose(self, state, context):
        def sample(*arguments):
            tokens, probs = context.sample(*arguments)
            return jnp.where(self.argmax_with_softmax, probs.argmax(-1), tokens), probs

        filled = jnp.where(self.never_catches_up, context.lengths - 1, state.filled)
        state, drawing = state._replace(filled=filled), context._replace(sample=sample)
        drafts, state = super().propose(state, drawing)
        own = jnp.take_along_axis(drafts.probs, drafts.tokens[..., None], -1)[..., 0]
        confidence = jnp.where(self.peeks_at_its_draw, own, drafts.confidence)
        return drafts._replace(confidence=confidence), state


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("argmax_with_softmax", "not drawn from"),
        ("never_catches_up", "misses committed tokens"),
        ("peeks_at_its_draw", "before drawing"),
    ],
)
def test_a_faulty_drafter_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_drafter(Faulty(DRAFT, **{fault: True}), TARGET)


@register_distinct
@dataclass(frozen=True)
class NeverRollsBack(Table):
    def __call__(self, tokens, positions, cache):
        logits, written = super().__call__(tokens, positions, cache)
        return logits, jnp.where(cache > 0, cache, written)


@register_distinct
@dataclass(frozen=True)
class KeepsRejectedTokens(Recurrent):
    """It is right about padding, and so is wrong only after a rejection."""

    def __call__(self, tokens, positions, total):
        logits, _ = super().__call__(tokens, positions, total)
        return logits, super().commit_block(total, Block(tokens, positions))

    def commit_block(self, total, kept):
        return total


@pytest.mark.parametrize("model", [TARGET, Recurrent(TARGET.logits[0])])
def test_a_right_model_passes(model):
    testing.check_model(model)


@pytest.mark.parametrize(
    "model", [NeverRollsBack(TARGET.logits), KeepsRejectedTokens(TARGET.logits[0])]
)
def test_a_faulty_model_fails(model):
    with pytest.raises(AssertionError, match="differ"):
        testing.check_model(model)
