from dataclasses import dataclass

import jax
import jax.numpy as jnp

import specjax
from specjax.draft.model import ModelDrafter
from specjax.draft.protocol import Context, Span
from specjax.pytrees import register_distinct


def two_steps(draft, target, text, first):
    """A head's distributions in the two slots after a text, where its first draft is `first`."""
    drafter, tokens = specjax.draft.drafter(draft, target), jnp.array([text])
    read, at = tokens[:, :-1], jnp.arange(len(text) - 1)[None]
    _, hidden, _ = target.with_hidden(read, at, target.init_cache(1, 16))
    span = Span(read, at, tuple(hidden[layer] for layer in drafter.layers))
    context = Context(
        tokens=tokens,
        lengths=jnp.array([len(text)]),
        limits=jnp.array([2]),
        num_draft=2,
        vocab_size=target.vocab_size,
        sample=lambda logits, *_: (jnp.array([first]), jax.nn.softmax(logits)),
    )
    return drafter.propose(drafter.prefill(drafter.init(1, 16), span), context)[0].probs[0]


@register_distinct
@dataclass(frozen=True)
class PeeksAtItsDraw(ModelDrafter):
    peeks: bool = True

    def propose(self, state, context):
        drafts, state = super().propose(state, context)
        own = jnp.take_along_axis(drafts.probs, drafts.tokens[..., None], -1)[..., 0]
        return drafts._replace(confidence=jnp.where(self.peeks, own, drafts.confidence)), state
