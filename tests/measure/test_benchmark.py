import pytest

import specjax
from specjax import verify
from specjax.measure import benchmark
from tests.support.table import counter

TARGET = counter()
OPTIONS = {"draft": TARGET, "num_draft": 4, "max_new_tokens": 10}
"""Shared, so that the tests share their programs."""


def test_tasks_add_up_to_the_whole():
    report = specjax.bench(TARGET, {"a": [[0], [1]], "b": [[2]]}, **OPTIONS)
    parts = report.tasks.values()
    assert [part.prompts for part in parts] == [2, 1]
    plain, fast = (
        sum(getattr(p, way).decode_seconds for p in parts) for way in ("plain", "speculative")
    )
    assert report.overall.speedup == pytest.approx(plain / fast)
    assert report.overall.speculative.tokens_per_round == 5
    assert report.overall.identical is True
    assert list(report.pass_seconds) == [1, 2, 4, 5, 8]


def test_both_ways_warm_up_and_then_take_turns(monkeypatch):
    calls = []

    def spy(target, prompt, **options):
        calls.append("plain" if options["draft"] is None else "draft")
        return specjax.generate(target, prompt, **options)

    monkeypatch.setattr(benchmark, "generate", spy)
    specjax.bench(TARGET, [[0], [1]], **OPTIONS)
    assert calls == ["plain", "draft", "plain", "draft", "draft", "plain"]


def test_a_verifier_that_changes_the_text_is_caught():
    credulous = verify.Rule(lambda key, tokens, q, p: (len(tokens), p[-1].argmax()))
    options = OPTIONS | {"draft": counter(stride=2), "verifier": credulous}
    report = specjax.bench(TARGET, [[0]], **options)
    assert report.overall.identical is False


def test_sampled_texts_are_not_compared():
    assert specjax.bench(TARGET, [[0]], temperature=1.0, **OPTIONS).overall.identical is None


@pytest.mark.parametrize(
    ("prompts", "draft", "message"),
    [([[0]], None, "needs a draft"), ([], TARGET, "none empty"), ([[0], []], TARGET, "Prompt 1")],
)
def test_bad_input(prompts, draft, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.bench(TARGET, prompts, draft=draft)
