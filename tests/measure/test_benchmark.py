import dataclasses
import itertools
from typing import NamedTuple

import pytest

import specjax
from specjax.generation import scheduler, transcript
from specjax.measure import benchmark
from specjax.measure.comparison import compare
from specjax.models import as_target
from tests.support.table import counter

TARGET = counter(vocab=12, context_length=512)
OPTIONS = {"draft": TARGET, "num_draft": 4, "max_new_tokens": 10}
"""These have the shapes of test_sweep.py, so that the tests share their programs."""


def test_tasks_add_up_to_the_whole():
    report = specjax.bench(TARGET, {"a": [[0], [1]], "b": [[2]]}, **OPTIONS)
    parts, document = report.tasks.values(), report.as_dict()
    assert [part.prompts for part in parts] == [2, 1]
    plain, fast = (
        sum(getattr(p, side).decode_seconds for p in parts) for side in ("plain", "speculative")
    )
    assert report.overall.speedup == pytest.approx(plain / fast)
    assert (document["tokens_per_round"], document["identical"]) == (5, True)
    waited = sum(part.speculative.time_to_first_token for part in parts)
    assert document["time_to_first_token"] == pytest.approx(waited / 3)
    one_by_one = {line["tokens"]: line["generate_seconds"] for line in document["passes"]}
    assert one_by_one == {n: n * report.pass_seconds[1] for n in (1, 2, 4, 5, 8)}


def test_the_whole_request_counts_the_first_round_once(monkeypatch):
    """The clock ticks at each reading: once over the prompt, and once over each dispatch."""
    ticks = itertools.count()
    for module in scheduler, transcript:
        monkeypatch.setattr(module, "perf_counter", lambda: next(ticks))
    stats = specjax.generate(TARGET, [0, 1, 2], **OPTIONS).stats
    assert (stats.prompt_seconds, stats.time_to_first_token, stats.decode_seconds) == (1, 2, 2)
    assert (stats.request_seconds, stats.request_tokens_per_second) == (3, 10 / 3)
    assert dataclasses.replace(stats, cached_tokens=1).prompt_tokens_per_second == 2


def timed(**seconds):
    """A completion of 10 tokens after a prompt of 3, which took these times."""
    out = specjax.generate(TARGET, [0, 1, 2], **OPTIONS)
    fields = {name: x for name, x in vars(out.stats).items() if name != "prompt_seconds"}
    return dataclasses.replace(out, stats=specjax.Stats(**fields | seconds))


def test_the_whole_request_gains_less_than_decoding():
    pair = timed(prompt_seconds=2, decode_seconds=8), timed(prompt_seconds=3, decode_seconds=2)
    expected = {"speedup": 4, "request_speedup": 2}
    expected |= {"plain_request_tokens_per_second": 1, "request_tokens_per_second": 2}
    expected |= {"plain_prompt_tokens_per_second": 1.5, "prompt_tokens_per_second": 1}
    assert compare([pair, pair], {}).as_dict().items() >= expected.items()


def test_stats_without_the_prompts_time_give_no_figure_for_the_request():
    both = compare([(timed(decode_seconds=8), timed(decode_seconds=2))], {})
    assert (both.speedup, both.request_speedup, both.plain.request_seconds) == (4, None, None)
    assert both.as_dict()["prompt_tokens_per_second"] is None


def test_both_sides_warm_up_and_then_take_turns_under_any_policy(monkeypatch):
    calls, policy = [], specjax.policies.DraftPolicy()

    def spy(target, prompt, **options):
        calls.append("plain" if options["draft"] is None else "draft")
        assert options["num_draft"] is policy
        return specjax.generate(target, prompt, **options | {"num_draft": 4})

    monkeypatch.setattr(benchmark, "generate", spy)
    report = specjax.bench(TARGET, [[0], [1]], **OPTIONS | {"num_draft": policy})
    assert calls == ["plain", "draft", "plain", "draft", "draft", "plain"]
    assert (report.overall.plain.drafted, report.overall.speculative.drafted) == (0, 16)


@pytest.mark.parametrize(
    ("options", "identical"),
    [
        ({}, False),
        ({"temperature": 1.0, "seed": 0}, None),
        ({"temperature": 1.0, "verifier": "coupled"}, None),
        ({"temperature": 1.0, "verifier": "coupled", "seed": 0}, False),
    ],
)
def test_a_changed_text_is_caught_where_the_texts_should_match(options, identical):
    out = specjax.generate(TARGET, [0], max_new_tokens=2)
    changed = dataclasses.replace(out, tokens=[1, 3])
    assert compare([(out, out), (out, changed)], options).identical is identical


def test_a_timed_pass_is_committed():
    committed = []

    class Recurrent(NamedTuple):
        vocab_size, context_length = 4, 16

        def init_cache(self, batch, capacity):
            return ()

        def __call__(self, tokens, positions, cache):
            return tokens[..., None] * 1.0, cache

        def commit_block(self, cache, kept):
            committed.append(kept.tokens.shape)
            return cache

    assert list(benchmark.time_passes(as_target(Recurrent()), [3, 17])) == [3]
    assert committed == [(1, 3)]


@pytest.mark.parametrize(
    ("prompts", "draft", "message"),
    [([[0]], None, "needs a draft"), ([], TARGET, "none empty"), ([[0], []], TARGET, "Prompt 1")],
)
def test_bad_input(prompts, draft, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.bench(TARGET, prompts, draft=draft)
