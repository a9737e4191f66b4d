import pytest

import specjax
from specjax import theory
from specjax.measure import Candidate, Plan


def test_it_predicts_from_costs_and_acceptance(tiny):
    """The tests' costs are 0.01 of a pass for a draft step, and as much for checking it."""
    target = tiny("llama")
    drafts = {"itself": target, "near": tiny("near")}
    found = specjax.plan(target, drafts, ["Hi", "Bye"], num_drafts=[4], seconds=1e-9)
    itself, near = found.candidates.values()
    assert found.prompts == 1
    assert itself.alpha == 1 > near.alpha
    assert itself.cost == pytest.approx(0.01)
    assert list(itself.measured) == [4, "auto"]
    assert itself.predicted[4] == pytest.approx(theory.speedup(1, 4, 0.02), rel=0.05)
    assert near.predicted[4] == pytest.approx(theory.speedup(near.alpha, 4, 0.02), rel=0.1)


def candidate(alpha, cost, speedup, potential=None):
    measured = {"auto": speedup}
    return Candidate(alpha=alpha, cost=cost, predicted={}, measured=measured, potential=potential)


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (candidate(0.7, 0.05, 2.0), candidate(0.3, 0.05, 1.2, 1.8), ("speculate", "a")),
        (candidate(0.8, 0.9, 1.0), candidate(0.2, 0.05, 1.05, 1.8), ("distil first", "b")),
        (candidate(0.2, 0.7, 0.99, 0.9), candidate(None, 0, 1.0), ("do not speculate", None)),
    ],
)
def test_advice(a, b, verdict):
    found = Plan(candidates={"a": a, "b": b}, prompts=1, plain=None, device="")
    assert found.verdict == verdict
    assert found.advice.lower().startswith(verdict[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"drafts": {}}, "dict from names"),
        ({"drafts": ["lookup"]}, "dict from names"),
        ({"prompts": "Hi"}, "list of prompts"),
        ({"num_drafts": [0]}, "from 1 to 64"),
        ({"num_draft": 3}, "Give num_drafts"),
        ({"seconds": float("nan")}, "above 0"),
        ({"seed": specjax.PerPrompt([1])}, "PerPrompt"),
    ],
)
def test_bad_input(tiny, change, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.plan(tiny("llama"), **{"drafts": {"a": "lookup"}, "prompts": ["Hi"]} | change)
