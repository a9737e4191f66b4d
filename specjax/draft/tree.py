"""A tree of drafts, held as a set of paths. Its size is static, and its shape is data."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.ops import PADDING, Block
from specjax.ops.caches import read_rows

SURE = 0.98
"""The chance of a draft that its drafter is sure of. It is below 1, so no child ties its parent."""


class Tree(NamedTuple):
    """Each node is the path of drafts that leads to it. The root is the row's newest token.

    A node's chance is a guess at whether the target will follow its path. No child's is as high as
    its parent's, so the likeliest nodes form a tree, in which a parent comes before its children.
    """

    paths: Int[Array, "batch nodes slots"]
    """What follows a node's depth in its path means nothing."""
    depths: Int[Array, "batch nodes"]
    chances: Float[Array, "batch nodes"]
    """0 for a node that only fills the shape."""

    @classmethod
    def root(cls, batch: int, slots: int) -> Self:
        depths = jnp.zeros((batch, 1), jnp.int32)
        return cls(jnp.zeros((batch, 1, slots), jnp.int32), depths, jnp.ones((batch, 1), "float32"))

    @classmethod
    def along(
        cls, chains: Int[Array, "batch n slots"], chances: Float[Array, "batch n slots"]
    ) -> Self:
        """Every prefix of some chains, given each draft's chance after those before it."""
        batch, count, slots = chains.shape
        depths = jnp.tile(jnp.arange(1, slots + 1, dtype=jnp.int32), (batch, count))
        return cls(chains.repeat(slots, 1), depths, jnp.cumprod(chances, -1).reshape(batch, -1))

    @property
    def ancestors(self) -> Bool[Array, "batch nodes nodes"]:
        """Whether node j is on the path to node i, which includes the root and i itself."""
        beyond = jnp.arange(self.paths.shape[-1])[None, None] >= self.depths[..., None]
        agree = ((self.paths[:, :, None] == self.paths[:, None]) | beyond[:, None]).all(-1)
        live = self.chances > 0
        above = self.depths[:, None] <= self.depths[..., None]
        return agree & above & live[:, None] & live[..., None]

    def tokens(self, newest: Int[Array, " batch"]) -> Int[Array, "batch nodes"]:
        last = jnp.take_along_axis(self.paths, self.depths[..., None] - 1, -1, mode="clip")[..., 0]
        return jnp.where(self.depths > 0, last, newest[:, None])

    def block(self, newest: Array, at: Int[Array, " batch"], read: Array) -> Block:
        """The nodes that are to be `read`, with the root `at` a position and the rest after it."""
        positions = jnp.where(read & (self.chances > 0), at[:, None] + self.depths, PADDING)
        indices = at[:, None] + jnp.arange(self.depths.shape[1], dtype=jnp.int32)[None]
        return Block(self.tokens(newest), positions, indices, self.ancestors)

    def take(self, nodes: Int[Array, "batch n"]) -> Self:
        return jax.tree.map(lambda x: read_rows(x, nodes), self)

    def keeping(self, kept: Bool[Array, "batch nodes"]) -> Self:
        return self._replace(chances=jnp.where(kept, self.chances, 0))

    def joined(self, other: Self) -> Self:
        return jax.tree.map(lambda *both: jnp.concatenate(both, 1), self, other)

    def best(self, size: int) -> tuple[Self, Int[Array, "batch size+1"]]:
        """The root and the likeliest `size` drafts, in that order, and where each of them was."""
        order = largest(self.chances, size + 1)
        exists = jnp.arange(size + 1)[None] < self.chances.shape[1]
        return self.take(order).keeping(exists), order

    def merged(self, other: Self, size: int) -> Self:
        """The best of two sets of paths. A path that comes again gains, as by another opinion."""
        both = self.joined(other)
        same = both.ancestors & (both.depths[:, None] == both.depths[..., None])
        chances = -jnp.expm1(jnp.where(same, jnp.log1p(-both.chances)[:, None], 0).sum(-1))
        return both._replace(chances=chances).keeping(~jnp.tril(same, -1).any(-1)).best(size)[0]

    def connected(self) -> Self:
        """Drops each node whose ancestors do not all come before it, as after a drafter's fault."""
        return self.keeping(jnp.tril(self.ancestors).sum(-1) == self.depths + 1)


def largest(values: Float[Array, "batch n"], count: int) -> Int[Array, "batch count"]:
    """The indices of the largest values, earlier ones first in a tie, and then zeros.

    So few values are compared in pairs, which a GPU does in one kernel and with no sort.
    """
    index, own = jnp.arange(values.shape[1], dtype=jnp.int32), values[..., None]
    is_earlier = (index[None] < index[:, None])[None]
    ranks = ((values[:, None] > own) | ((values[:, None] == own) & is_earlier)).sum(-1)
    has_rank = ranks[:, None] == jnp.arange(count)[None, :, None]
    return jnp.where(has_rank, index[None, None], 0).max(-1)
