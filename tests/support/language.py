"""A tiny model whose distributions have a head and a long tail, and samples made by NumPy."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.laws import filtered

VOCAB = 160


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bigrams:
    logits: jax.Array
    stop_tokens: tuple = field(default=(), metadata={"static": True})

    vocab_size, context_length = VOCAB, 512

    def init_cache(self, batch, capacity):
        return jnp.zeros((batch, 1))

    def __call__(self, tokens, positions, cache):
        return self.logits[tokens], cache


def noise(seed):
    return np.random.default_rng(seed).normal(size=(VOCAB, VOCAB)).astype(np.float32)


def _zipf(rng):
    ranks = rng.permuted(np.tile(np.arange(1, VOCAB + 1), (VOCAB, 1)), axis=1)
    return (-rng.uniform(1, 5, (VOCAB, 1)) * np.log(ranks)).astype(np.float32)


LOGITS = _zipf(np.random.default_rng(0)) + 0.3 * noise(1)
MODEL = Bigrams(jnp.asarray(LOGITS))


def law(logits=LOGITS, **sampler):
    return np.array([filtered(row, **sampler) for row in logits])


def records(probs, tokens=5000, seed=0, length=250, end=None, **claimed):
    """Chains from a matrix of transitions. The `end` token stops one, and is not shown."""
    rng, count = np.random.default_rng(seed), tokens // length
    chains, ends = [np.arange(count) % VOCAB], probs.cumsum(-1)
    for _ in range(length):
        chains.append((ends[chains[-1], :-1] < rng.random((count, 1))).sum(-1))
    rows = np.array(chains).T.tolist()
    rows = [row[: row.index(end, 1)] if end in row[1:] else row for row in rows]
    return [{"prompt": row[:1], "tokens": row[1:], **claimed} for row in rows]
