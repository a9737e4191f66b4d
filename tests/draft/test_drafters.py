from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.decode.drafting import Drafts
from specjax.draft import Context, Proposal
from specjax.draft.model import ModelDrafter
from specjax.pytrees import register_distinct
from specjax.testing.table import Table
from tests.support import checkpoints
from tests.support.table import counter


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Guess:
    """A drafter of the user's, which adds fixed offsets to the last token."""

    offsets: jax.Array
    layers = ()

    def init(self, batch, capacity):
        return ()

    def prefill(self, state, span):
        return state

    commit = prefill

    def propose(self, state, context):
        last = jnp.take_along_axis(context.tokens, context.lengths[:, None] - 1, 1)
        tokens = last + self.offsets[None]
        counts = jnp.full(len(tokens), context.num_draft)
        return Proposal(tokens, jax.nn.one_hot(tokens, context.vocab_size), counts), state


@register_distinct
@dataclass(frozen=True)
class Watcher(Guess):
    """Adds up the hidden states that it is shown."""

    layers = (0,)

    def init(self, batch, capacity):
        return jnp.zeros(batch)

    def prefill(self, state, span):
        return state + jnp.where(span.positions < specjax.PADDING, span.hidden[0][..., 0], 0).sum(1)

    commit = prefill


@pytest.mark.parametrize(
    ("offsets", "rounds"), [([1, 2, 3, 4], 2), ([1, 9, 3, 4], 5), ([99, -50, 3, 4], 10)]
)
def test_a_drafter_of_the_users(offsets, rounds):
    guess = Guess(jnp.array(offsets))
    out = specjax.generate(counter(), [0], draft=guess, num_draft=4, max_new_tokens=10)
    assert out.tokens == list(range(1, 11))
    assert out.stats.rounds == rounds


def test_a_drafter_sees_the_hidden_state_of_each_committed_token_once(tiny):
    target, drafter, options = tiny("llama", "jax"), Watcher(jnp.arange(4)), specjax.Options()
    state = specjax.init(jax.random.key(0), target, drafter, [[4, 5, 6]], [3], options)
    for _ in range(2):
        state, _ = jax.jit(specjax.step, static_argnums=2)(target, drafter, "block", options, state)
    seen = state.tokens[0, : state.lengths[0] - 1]
    np.testing.assert_allclose(
        state.draft[0], target.module().embedding.take(seen)[:, 0].sum(), 1e-5
    )


@pytest.mark.parametrize(
    ("token", "q"), [(0, [0.5, np.nan]), (0, [0.5, np.inf]), (0, [0, 1]), (2, [1, 1]), (-1, [1, 1])]
)
def test_drafts_end_at_one_that_cannot_have_come_from_its_q(token, q):
    probs = jnp.array([[[1.0, 0], q, [1, 0]]])
    drafts = Drafts.of(Proposal(jnp.array([[0, token, 0]]), probs, jnp.array([3]))).valid_prefix()
    assert drafts.counts.tolist() == [1]
    assert drafts.probs.sum() == 1


def test_a_draft_that_gives_nan_is_never_accepted():
    broken = Table(jnp.full((32, 32, 32), jnp.nan))
    out = specjax.generate(counter(), [0], draft=broken, num_draft=4, max_new_tokens=6)
    assert (out.tokens, out.stats.accepted) == ([1, 2, 3, 4, 5, 6], 0)
    assert np.isfinite(out.logprobs).all()


@pytest.mark.parametrize("vocab", [257, 320])
def test_a_vocabulary_padded_or_short_of_added_tokens(tiny, tmp_path, vocab):
    folder = checkpoints.write_llama(tmp_path, vocab=vocab)
    checkpoints.write_tokenizer(folder, added=["</s>", "<s>", "<extra>"][: vocab - 256])
    prompt, options = [257, 258, 3], {"max_new_tokens": 30, "num_draft": 4}
    out = specjax.generate(tiny("llama"), prompt, draft=specjax.load(folder), **options)
    assert out.tokens == specjax.generate(tiny("llama"), prompt, **options).tokens
    assert out.stats.accepted > 0


@register_distinct
@dataclass(frozen=True)
class OwnContext(ModelDrafter):
    def propose(self, state, context):
        return super().propose(state, Context(*context[:6]))


def test_a_context_made_of_its_required_fields_still_fits_the_vocabulary():
    wider, options = OwnContext(counter(vocab=40)), specjax.Options()
    state = specjax.init(jax.random.key(0), counter(), wider, [[1]], [1], options)
    _, info = jax.eval_shape(lambda: specjax.step(counter(), wider, "block", options, state))
    assert info.tokens.shape == (1, 5)
