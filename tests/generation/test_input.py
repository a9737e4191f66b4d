import pytest

import specjax
from specjax import PerPrompt, machine
from tests.support.table import counter


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-0.1, float("nan"), float("inf"), "hot", [0, 1])),
        *(("top_k", value) for value in (-1, 2.5, True, -(10**30))),
        *(("top_p", value) for value in (0, 1.01)),
        *(("max_new_tokens", value) for value in (0, None, 3.0)),
        *(("num_draft", value) for value in (-1, 65, "4", PerPrompt([1]))),
        *(("stop_tokens", value) for value in ([32], [-1], "end", [[1]])),
        *(("seed", value) for value in (-1, 0.5, PerPrompt([1, 2]))),
        *(("draft", value) for value in ("gpt2", 3)),
        *(("min_p", value) for value in (-0.1, 2)),
        *(("min_new_tokens", value) for value in (-1, 257)),
        *(("repetition_penalty", value) for value in (1e-50, float("inf"))),
        ("presence_penalty", float("nan")),
        ("frequency_penalty", "1"),
        *(("logit_bias", value) for value in ([1], {"one": 1}, {32: 1}, {1: float("inf")})),
        ("logit_bias", dict.fromkeys(range(32), -float("inf"))),
        *(("stop", value) for value in ("", [1], "no tokenizer")),
        ("template_args", {"tools": []}),
        ("cache", {}),
        ("verifier", "greedy"),
        ("batch_size", 0),
        ("temprature", 1),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(specjax.OptionError, match=name):
        specjax.generate_batch(counter(), [[1]], **{name: value})


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([{"role": "user", "content": ""}], "empty"),
        ("x" * 512, "512 tokens.*context of 512"),
        ([1, 259], "id 259"),
        ([-1], "id -1"),
        (["one", "two"], "generate_batch"),
        (None, "not None"),
        ([{"role": "user"}], "content"),
        ("\ud800", "Unicode"),
    ],
)
def test_a_bad_prompt(tiny, prompt, message):
    with pytest.raises(specjax.PromptError, match=message):
        specjax.generate(tiny("llama"), prompt)


def test_a_batch_names_its_bad_prompt(tiny):
    with pytest.raises(specjax.PromptError, match=r"Prompt 1: .*empty"):
        specjax.generate_batch(tiny("llama"), ["a", ""])
    with pytest.raises(specjax.PromptError, match="list of prompts"):
        specjax.generate_batch(tiny("llama"), "one prompt")


def test_text_needs_a_tokenizer_and_messages_a_template(tiny):
    with pytest.raises(specjax.PromptError, match="no tokenizer"):
        specjax.generate(counter(), "text")
    with pytest.raises(specjax.PromptError, match="no chat template"):
        specjax.generate(tiny("gpt2"), [{"role": "user", "content": "Hi"}])


def test_a_name_is_not_a_model():
    with pytest.raises(specjax.OptionError, match=r"specjax\.load"):
        specjax.generate("gpt2", "Hi")


def test_caches_that_will_not_fit(tiny, monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr(machine, "free_memory", lambda device: 1000)
    with pytest.raises(specjax.ModelError, match=r"memory for caches.*batch_size"):
        specjax.generate(model, "Hi")


def test_temporaries_that_will_not_fit(tiny, monkeypatch):
    model, free = tiny("llama"), iter([2**40, 1000])
    monkeypatch.setattr(machine, "free_memory", lambda device: next(free))
    with pytest.raises(specjax.ModelError, match=r"memory for reading prompts.*batch_size"):
        specjax.generate(model, "Hi")
