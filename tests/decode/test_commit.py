"""A model whose cache cannot be undone by writing over it."""

import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.testing.table import toy_model
from tests.support.table import Recurrent

LOGITS = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)


def test_it_is_shown_each_kept_token_once_and_no_rejected_one():
    model, cache = Recurrent(jnp.asarray(LOGITS)), specjax.PromptCache()
    options = {"draft": specjax.draft.Lookup(1), "num_draft": 3, "cache": cache}
    for prompt in [1, 2, 3] * 50, [1, 2, 3, 0]:
        expected = list(prompt)
        for _ in range(40):
            expected.append(int(LOGITS[(sum(expected) + len(expected)) % 7].argmax()))
        out = specjax.generate(model, prompt, max_new_tokens=40, **options)
        assert prompt + out.tokens == expected
        assert 0 < out.stats.accepted < out.stats.drafted
        assert out.stats.cached_tokens == 0


def test_it_cannot_be_a_draft():
    with pytest.raises(specjax.ModelError, match="commit_block"):
        specjax.generate(toy_model(0), [0], draft=Recurrent(jnp.asarray(LOGITS)))
