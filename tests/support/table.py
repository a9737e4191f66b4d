from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from specjax.pytrees import register_distinct
from specjax.testing.table import Table


def counter(vocab=32, stride=1, **options):
    """Greedily, it adds `stride` to the last token."""
    logits = 5 * np.roll(np.eye(vocab, dtype=np.float32), stride, axis=1)
    return Table(jnp.broadcast_to(logits, (vocab,) * 3), **options)


@register_distinct
@dataclass(frozen=True)
class Recurrent:
    """Its state is the sum of all its tokens, which it takes up only when they are committed."""

    logits: jax.Array
    context_length = 512

    @property
    def vocab_size(self):
        return self.logits.shape[1]

    def init_cache(self, batch, capacity):
        return jnp.zeros(batch, jnp.int32)

    def __call__(self, tokens, positions, total):
        return self.logits[(total[:, None] + jnp.cumsum(tokens + 1, -1)) % len(self.logits)], total

    def commit_block(self, total, kept):
        return total + (kept.tokens + 1).sum(-1, where=kept.positions < specjax.PADDING)
