"""A model so small that the probability of every text can be computed without the decoder."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.ops import Block
from specjax.ops.caches import read_rows, write_rows
from specjax.pytrees import pytree
from specjax.sampling import Options
from specjax.testing.basics import Law
from specjax.testing.reference import next_probs


@pytree
class Table:
    """A model that looks its logits up by the last two tokens.

    It reads the earlier token from its cache, so a fault in the cache changes the output.
    """

    logits: Float[Array, "vocab vocab vocab"]
    context_length: int = field(default=128, metadata={"static": True})

    @property
    def vocab_size(self) -> int:
        return self.logits.shape[-1]

    def init_cache(self, batch: int, capacity: int) -> Array:
        return jnp.zeros((batch, capacity), jnp.int32)

    def __call__(self, tokens: Array, positions: Array, cache: Array) -> tuple[Array, Array]:
        cache = cache.at[jnp.arange(len(cache))[:, None], positions].set(tokens, mode="drop")
        before = jnp.take_along_axis(cache, jnp.maximum(positions - 1, 0), 1, mode="clip")
        return self.logits[before, tokens], cache

    def read_tree(self, block: Block, cache: Array) -> tuple[Array, Array]:
        at, previous = block.cache_indices, jnp.maximum(block.positions - 1, 0)
        is_parent = block.among_itself(None) & (block.positions[:, None] == previous[..., None])
        parents = jnp.take_along_axis(at, is_parent.argmax(-1), 1)
        cache = write_rows(cache, block.tokens, at)
        before = read_rows(cache, jnp.where(is_parent.any(-1), parents, previous))
        return self.logits[before, block.tokens], cache

    def move(self, cache: Array, sources: Array, targets: Array) -> Array:
        return write_rows(cache, read_rows(cache, sources), targets)


def toy_model(seed: int, vocab_size: int = 4, context_length: int = 128) -> Table:
    """Makes a `Model` that looks its logits up in a random table, by the last two tokens.

    It has no tokenizer, so its prompts are lists of ids. Any such model can draft for another.

    Args:
        seed: Chooses the table.
        vocab_size: The number of tokens. The table has the cube of that many entries.
        context_length: The most tokens that a row can hold.

    Returns:
        The model.

    Examples:
        >>> import specjax
        >>> specjax.testing.toy_model(0, vocab_size=6).vocab_size
        6
    """
    logits = np.random.default_rng(seed).normal(size=(vocab_size,) * 3)
    return Table(jnp.asarray(logits, jnp.float32), context_length)


def joint_law(table: Table, prompt: Sequence[int], length: int, **settings: Any) -> Law:
    """Returns the exact probability of each continuation of `length` tokens, under the options."""
    logits, options = np.asarray(table.logits), Options(**settings)
    law: Law = {(): 1.0}
    for _ in range(length):
        probs = {x: next_probs(logits[(*prompt, *x)[-2:]], prompt, x, options) for x in law}
        law = {(*x, token): law[x] * p for x in law for token, p in enumerate(probs[x]) if p > 0}
    return law
