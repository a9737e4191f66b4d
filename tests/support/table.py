"""A model small enough to enumerate, which still gives wrong answers if its cache is wrong."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """Logits by the last two tokens. The earlier one comes from the cache."""

    logits: jax.Array
    context_length: int = field(default=64, metadata={"static": True})

    @property
    def vocab_size(self):
        return self.logits.shape[-1]

    def init_cache(self, batch, capacity):
        return jnp.zeros((batch, capacity), jnp.int32)

    def __call__(self, tokens, positions, cache):
        cache = cache.at[jnp.arange(len(cache))[:, None], positions].set(tokens, mode="drop")
        before = jnp.take_along_axis(cache, jnp.maximum(positions - 1, 0), 1, mode="clip")
        return self.logits[before, tokens], cache


def random_table(seed, vocab=4, **options):
    logits = np.random.default_rng(seed).normal(size=(vocab,) * 3)
    return Table(jnp.asarray(logits, jnp.float32), **options)


def counter(vocab=32, stride=1, **options):
    """Greedily, it adds `stride` to the last token."""
    logits = 5 * np.roll(np.eye(vocab, dtype=np.float32), stride, axis=1)
    return Table(jnp.broadcast_to(logits, (vocab,) * 3), **options)
