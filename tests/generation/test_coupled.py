"""Under `coupled`, a drafted batch gives plain decoding's text for each seed and any options."""

import numpy as np
import pytest

import specjax
from specjax import PerPrompt

CHOICES = {
    "temperature": [0, 0.3, 1.0, 1.0, 2.0],
    "top_k": [None, 2, 20],
    "top_p": [None, 0.8],
    "min_p": [None, 0.1],
    "repetition_penalty": [1.0, 0.7, 1.5],
    "presence_penalty": [0, -1.0, 0.5],
    "frequency_penalty": [0, 0.3],
    "logit_bias": [None, {97: 5.0, 98: 5.0}, {97: -np.inf, 256: 4.0}],
    "max_new_tokens": [5, 17, 40],
    "min_new_tokens": [0, 5],
    "stop": [None, "aba", ["bb", "\n"]],
    "stop_tokens": [None, [], [98]],
}


@pytest.mark.parametrize(
    ("seed", "backend_name", "name"),
    [(3, None, "near"), pytest.param(0, "jax", "gpt2", marks=pytest.mark.real)],
)
def test_the_text_is_that_of_plain_decoding(tiny, seed, backend_name, name):
    random, target = np.random.default_rng(seed), tiny("llama", backend_name)
    draft = [tiny(name, backend_name), "lookup"]
    prompts = [random.integers(97, 100, size=random.integers(1, 150)) for _ in range(60)]
    options = {"verifier": "coupled", "seed": seed} | {
        name: PerPrompt([values[i] for i in random.integers(len(values), size=len(prompts))])
        for name, values in CHOICES.items()
    }
    shape = {"num_draft": 10, "batch_size": 5}
    fast = specjax.generate_batch(target, prompts, draft=draft, **shape, **options)
    plain = specjax.generate_batch(target, prompts, batch_size=1, **options)
    for out, expected in zip(fast, plain, strict=True):
        assert (out.tokens, out.text) == (expected.tokens, expected.text)
        assert out.finish_reason == expected.finish_reason
        np.testing.assert_allclose(out.sampling_logprobs, expected.sampling_logprobs, atol=1e-3)
    assert 0 < sum(o.stats.accepted for o in fast) < sum(o.stats.drafted for o in fast)
