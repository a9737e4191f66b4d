import numpy as np
import pytest

import specjax
from specjax.testing.table import Table, toy_model
from tests.support.table import Recurrent

PROMPTS = ["Hi", "A longer one " * 12, [{"role": "user", "content": "Why?"}]]


@pytest.mark.parametrize(
    "held",
    [
        {},
        *(
            pytest.param(x, marks=pytest.mark.real)
            for x in ({"backend": "jax"}, {"mesh": "data=8"})
        ),
    ],
)
def test_scores_are_the_logprobs_of_decoding(tiny, held):
    options = {"draft": tiny("near"), "num_draft": 4, "batch_size": 3, "max_new_tokens": 20}
    outs = specjax.generate_batch(tiny("llama"), PROMPTS, n=2, temperature=0.7, seed=0, **options)
    raw = specjax.score(tiny("llama", **held), PROMPTS, outs, batch_size=4)
    tempered = specjax.score(tiny("llama", **held), PROMPTS, outs, batch_size=4, temperature=0.7)
    for out, one, other in zip(outs, raw, tempered, strict=True):
        assert (one.tokens, one.is_greedy) == (out.tokens, False)
        np.testing.assert_allclose(one.logprobs, out.logprobs, atol=1e-4)
        np.testing.assert_allclose(other.logprobs, out.sampling_logprobs, atol=1e-4)


def test_text_ids_and_nothing(tiny):
    text, ids, nothing = specjax.score(tiny("llama"), ["Hi"], [" you", list(b" you"), ""])
    assert (text, nothing.logprobs) == (ids, [])
    assert specjax.score(tiny("llama"), [], []) == []


def test_a_recurrent_model_commits_each_chunk():
    target = Recurrent(toy_model(0, vocab_size=7).logits[0])
    out = specjax.generate(target, [1, 2], max_new_tokens=200)
    (found,) = specjax.score(target, [[1, 2]], [out])
    assert found.is_greedy
    np.testing.assert_allclose(found.logprobs, out.logprobs, atol=1e-5)


@pytest.mark.parametrize(
    ("prompts", "completions", "options", "message"),
    [
        ([[0], [1]], [[0]] * 3, {}, "3 completions of 2 prompts"),
        ([[0]], "text", {}, "completions must be a list"),
        ([[0]], [[4]], {}, "Completion 0"),
        ([[0]], [[0] * 129], {}, "do not fit"),
        ([[]], [[0]], {}, "Prompt 0: The prompt is empty"),
        ([[0]], [[0]], {"temperature": 0}, "temperature"),
        ([[0]], [[0]], {"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_input(prompts, completions, options, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.score(toy_model(0), prompts, completions, **options)


def test_nan_is_an_error():
    with pytest.raises(specjax.NumericalError):
        specjax.score(Table(toy_model(0).logits * np.nan), [[0]], [[1]])
