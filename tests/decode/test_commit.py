"""A model whose cache cannot be undone by writing over it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.pytrees import register_distinct
from specjax.testing.table import toy_model

LOGITS = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)


@register_distinct
@dataclass(frozen=True)
class Recurrent:
    """Its state is the sum of all its tokens, which it takes up only when they are committed."""

    logits: jax.Array
    vocab_size, context_length = 4, 512

    def init_cache(self, batch, capacity):
        return jnp.zeros(batch, jnp.int32)

    def __call__(self, tokens, positions, total):
        return self.logits[(total[:, None] + jnp.cumsum(tokens + 1, -1)) % 7], total

    def commit_block(self, total, kept):
        return total + (kept.tokens + 1).sum(-1, where=kept.positions < specjax.PADDING)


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
