import jax.numpy as jnp
import pytest

import specjax
from specjax.testing.table import Table
from tests.support.table import counter

MODEL, K = counter(), 4


def count(draft=MODEL, **options):
    return specjax.generate(MODEL, [0], draft=draft, num_draft=K, **options)


@pytest.mark.parametrize("draft", [MODEL, counter(stride=2), None])
@pytest.mark.parametrize("end", range(1, 2 * K + 3))
def test_an_end_token_in_each_slot(draft, end):
    out = count(draft, stop_tokens=[end])
    assert (out.tokens, out.finish_reason) == (list(range(1, end + 1)), "stop")
    assert len(out.logprobs) == end


def test_the_first_of_several_end_tokens_wins():
    assert count(stop_tokens=[4, 2, 3]).tokens == [1, 2]


def test_an_end_token_in_the_prompt_or_a_rejected_draft_ends_nothing():
    assert count(counter(stride=9), stop_tokens=[0, 9], max_new_tokens=3).tokens == [1, 2, 3]


@pytest.mark.parametrize("budget", range(1, 2 * K + 3))
def test_each_budget_is_met_exactly(budget):
    out = count(max_new_tokens=budget)
    assert (out.tokens, out.finish_reason) == (list(range(1, budget + 1)), "length")
    assert out.stats.drafted == budget - out.stats.rounds, "no draft is made past the budget"


@pytest.mark.parametrize(
    ("end", "budget", "reason"), [(2, 4, "stop"), (4, 2, "length"), (3, 3, "stop")]
)
def test_of_an_end_token_and_the_budget_the_earlier_wins(end, budget, reason):
    out = count(stop_tokens=[end], max_new_tokens=budget)
    assert (len(out.tokens), out.finish_reason) == (min(end, budget), reason)


def test_drafts_after_a_rejection_are_not_judged():
    stats = count(counter(stride=2), max_new_tokens=10).stats
    assert (stats.drafted, stats.judged, stats.alpha) == (6 * K + 3 + 2 + 1, 9, 0)


def test_drafts_after_the_end_do_not_lower_the_acceptance():
    stats = count(stop_tokens=[2]).stats
    assert (stats.drafted, stats.accepted, stats.alpha) == (2, 2, 1)


@pytest.mark.parametrize("room", range(1, K + 3))
def test_the_context_fills_to_its_last_position(tiny, backend, room):
    model, prompt = tiny("llama", backend), [7] * (512 - room)
    out = specjax.generate(model, prompt, draft=model, num_draft=4, stop_tokens=[])
    assert (len(out.tokens), out.finish_reason) == (room, "length")
    assert out.tokens == specjax.generate(model, prompt, stop_tokens=[]).tokens


@pytest.mark.parametrize(("length", "accepted"), [(1, 7), (12, 0)])
def test_past_the_drafts_context_the_target_goes_on_alone(length, accepted):
    draft = counter(context_length=8)
    out = specjax.generate(MODEL, list(range(length)), draft=draft, num_draft=7, max_new_tokens=15)
    assert out.tokens == list(range(length, length + 15))
    assert out.stats.accepted == out.stats.drafted == accepted


@pytest.mark.parametrize("value", [jnp.nan, jnp.inf])
@pytest.mark.parametrize("temperature", [0, 0.01])
def test_a_target_without_a_distribution_is_an_error(value, temperature):
    broken = Table(MODEL.logits.at[:, 3, 20].set(value))
    with pytest.raises(specjax.NumericalError, match="after 3 new tokens"):
        specjax.generate(broken, [0], draft=MODEL, num_draft=K, temperature=temperature, seed=0)


def test_nan_after_a_rejected_draft_does_no_harm():
    broken = Table(MODEL.logits.at[:, 9].set(jnp.nan))
    out = specjax.generate(broken, [0], draft=counter(stride=9), num_draft=K, max_new_tokens=5)
    assert out.tokens == [1, 2, 3, 4, 5]
