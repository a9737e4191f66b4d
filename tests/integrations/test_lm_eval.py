import json

import numpy as np
import pytest

import specjax
from tests.support.rollout import logits_of

pytestmark = pytest.mark.extras


@pytest.fixture
def harness(tiny):
    from specjax.integrations.lm_eval import HarnessModel

    return lambda **options: HarnessModel(tiny("llama"), **options)


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def log_likelihood(model, context, rest):
    logits = np.float64(logits_of(model, [*context, *rest]))[len(context) - 1 : -1]
    return (logits[range(len(rest)), list(rest)] - np.log(np.exp(logits).sum(-1))).sum()


def test_log_likelihoods_with_a_long_context_and_with_none(harness, tiny):
    found = harness(max_length=8).loglikelihood(
        requests(("Hi ", "you"), ("", "ab"), ("abcdefghi", "jk"))
    )
    pairs = (b"Hi", b" you"), ([256], b"ab"), (b"cdefghi", b"jk")
    assert [x for x, _ in found] == pytest.approx(
        [log_likelihood(tiny("llama"), *x) for x in pairs], abs=1e-3
    )


def test_a_long_text_is_scored_in_windows(harness, tiny):
    (found,) = harness(max_length=4).loglikelihood_rolling(requests(("abcdef",)))
    windows = ([256], b"abcd"), (b"bcd", b"ef")
    assert found == pytest.approx(sum(log_likelihood(tiny("llama"), *x) for x in windows), abs=1e-3)


def test_each_request_is_generated_under_its_own_options(harness, tiny):
    text = specjax.generate(tiny("llama"), "Hi", max_new_tokens=30).text
    stop = next(letter for letter in text[3:] if letter.isascii())
    asked = ("Hi", {"max_gen_toks": 30, "until": []}), ("Hi", {"until": [stop], "do_sample": False})
    found = harness(draft=tiny("near")).generate_until(requests(*asked))
    assert found == [text, text.partition(stop)[0]]


@pytest.mark.parametrize("chat", [False, True])
def test_the_harness_runs_a_task_by_the_models_name(folders, tmp_path, chat):
    import lm_eval

    import specjax.integrations.lm_eval  # noqa: F401

    rows = [{"q": f"Is {n} odd?", "a": n % 2} for n in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "odd", "output_type": "multiple_choice", "dataset_path": "json"}
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    task |= {"dataset_kwargs": files, "test_split": "test"}
    task |= {"doc_to_text": "q", "doc_to_target": "a", "doc_to_choice": ["no", "yes"]}
    arguments = f"pretrained={folders['llama']},quantize=int8"
    found = lm_eval.simple_evaluate("specjax", arguments, [task], apply_chat_template=chat)
    assert len(found["samples"]["odd"]) == 4
    assert 0 <= found["results"]["odd"]["acc,none"] <= 1
