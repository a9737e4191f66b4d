"""A model small enough to enumerate, and its exact law, worked out without the decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.testing.basics import Law
from specjax.testing.reference import next_probs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """Logits by the last two tokens. The earlier comes from the cache, so a wrong cache shows."""

    logits: Float[Array, "vocab vocab vocab"]
    context_length: int = field(default=64, metadata={"static": True})

    @property
    def vocab_size(self) -> int:
        return self.logits.shape[-1]

    def init_cache(self, batch: int, capacity: int) -> Array:
        return jnp.zeros((batch, capacity), jnp.int32)

    def __call__(self, tokens: Array, positions: Array, cache: Array) -> tuple[Array, Array]:
        cache = cache.at[jnp.arange(len(cache))[:, None], positions].set(tokens, mode="drop")
        before = jnp.take_along_axis(cache, jnp.maximum(positions - 1, 0), 1, mode="clip")
        return self.logits[before, tokens], cache


def random_table(seed: int, vocab: int = 4, context_length: int = 64) -> Table:
    logits = np.random.default_rng(seed).normal(size=(vocab,) * 3)
    return Table(jnp.asarray(logits, jnp.float32), context_length)


def joint_law(table: Table, prompt: Sequence[int], length: int, **options: Any) -> Law:
    """The probability of each continuation."""
    logits = np.asarray(table.logits)
    law: Law = {(): 1.0}
    for _ in range(length):
        law = {
            (*start, token): chance * p
            for start, chance in law.items()
            for token, p in enumerate(
                next_probs(logits[(*prompt, *start)[-2:]], prompt, start, **options)
            )
            if p > 0
        }
    return law
