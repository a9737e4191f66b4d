"""What one pass of a model reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.errors import ModelError

PADDING = 2**30
"""The position of a token that only fills a static shape. It lies past the end of every cache, so
JAX's own indexing drops the write."""

Tokens = Int[Array, "batch tokens"]
Positions = Int[Array, "batch tokens"]
Mask = Bool[Array, "batch queries keys"]


class Block(NamedTuple):
    """The tokens of one pass, where each is stored, and which tokens each one sees.

    By default the block is a chain: each token is stored at its position, and sees the cache up to
    there. With `indices` or a `mask`, a token sees the context, which is the cache below the
    block's lowest index, and those tokens of the block that the mask shows it. A sliding window is
    measured in positions, and takes the context to be stored at its positions.

    Attributes:
        tokens: The token ids.
        positions: Each token's place in the text, which its position embedding encodes. A token at
            `PADDING` only fills the shape: it is not stored, and no other token sees it.
        indices: Each token's index in the cache, distinct within a row. By default its position.
        mask: `mask[row, i, j]` says whether token i sees token j of the block. By default a token
            sees itself and the tokens at lower indices.
    """

    tokens: Tokens
    positions: Positions
    indices: Positions | None = None
    mask: Mask | None = None

    @property
    def is_chain(self) -> bool:
        return self.indices is None and self.mask is None

    @property
    def cache_indices(self) -> Positions:
        """Where each token is stored. Padding is at `PADDING`, whatever `indices` says of it."""
        if self.indices is None:
            return self.positions
        return jnp.where(self.positions < PADDING, self.indices, PADDING)

    def chain_positions(self, reader: str) -> Positions:
        """The positions, for a `reader` that can take only a chain. Any other block is refused."""
        if not self.is_chain:
            raise ModelError(f"{reader} cannot take a block with its own cache indices or mask.")
        return self.positions

    def among_itself(self, window: int | None) -> Mask:
        """Which of the block's own tokens each one sees."""
        at, reach = self.cache_indices, self.positions[..., None] - (window or PADDING)
        own = visible(at, at, None) if self.mask is None else self.mask
        return own & (self.positions[:, None] > reach)

    def sees(self, length: int, window: int | None, ring: int | None = None) -> Mask:
        """Which of the first `length` entries of the cache each token sees, once all are stored."""
        at = self.cache_indices
        cached = held(at, length, ring)
        reach = self.positions[..., None] - (window or PADDING)
        context = (cached < at.min(-1, keepdims=True))[:, None] & (cached[:, None] > reach)
        put = jax.vmap(lambda row, at, own: row.at[:, at].set(own, mode="drop"))
        seen = put(context, in_ring(at, ring), self.among_itself(window))
        return seen | (at >= PADDING)[..., None]  # or padding's softmax would be NaN

    def padded(self, count: int) -> "Block":
        """This block with `count` tokens of padding at the end of each row."""

        def pad(x: Array, value: int = 0) -> Array:
            return jnp.pad(x, [(0, 0), *[(0, count)] * (x.ndim - 1)], constant_values=value)

        tokens, positions = pad(self.tokens), pad(self.positions, PADDING)
        return Block(tokens, positions, *jax.tree.map(pad, (self.indices, self.mask)))


def in_ring(positions: Positions, size: int | None) -> Positions:
    """Where each position is stored in a ring of this size, if the cache is one."""
    return positions if size is None else jnp.where(positions < PADDING, positions % size, PADDING)


def held(positions: Positions, length: int, ring: int | None) -> Positions:
    """The positions in the first `length` entries of a cache, once these are stored."""
    entries = jnp.arange(length)[None]
    if ring is None:
        return entries
    last = jnp.where(positions < PADDING, positions, 0).max(-1, keepdims=True)
    return jnp.where(entries <= last, last - (last - entries) % ring, PADDING)


def visible(queries: Positions, keys: Positions, window: int | None) -> Mask:
    """Who sees whom in a chain, by position. Padding sees all, or its softmax would be NaN."""
    age = queries[..., None] - keys[:, None]
    if window is None:
        return age >= 0
    return (age >= 0) & ((age < window) | (queries[..., None] >= PADDING))
