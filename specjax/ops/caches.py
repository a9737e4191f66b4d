"""What a layer's cache is, the formats that plain JAX uses, and how to write to one."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree, Shaped

from specjax.errors import ModelError
from specjax.mesh import Axes
from specjax.ops import definition
from specjax.ops.block import PADDING, Block, Mask, Positions, in_ring, visible
from specjax.ops.definition import Attended, Attention, PerHead, Projections, split
from specjax.pytrees import pytree

Rows = Shaped[Array, "batch capacity *entry"]

_QUERY_PARTS, _FEWEST_QUERIES = 4, 128
"""Training attends in up to four parts, which saves 3/8 of the scores. Each is compiled apart."""
_SHORTEST = 512
"""The shortest prefix of a cache that plain JAX reads. Each doubling is one more branch."""


class CacheShape(NamedTuple):
    """What an empty cache is made from, in any format."""

    batch: int
    heads: int
    """The key-value heads of all shards together."""
    capacity: int
    head_size: int
    dtype: DTypeLike
    shards: int = 1
    last_layer: bool = True

    def axes(self, heads_at: int) -> Axes:
        """The logical axes of a cache's arrays, given which of their axes holds the heads."""
        return "batch", *[None] * (heads_at - 1), "heads" if self.shards > 1 else None


class LayerState:
    """A pytree that holds what one layer knows of the tokens so far.

    On a mesh, its arrays are sharded by its `logical_axes`.
    """

    @property
    def reads_only_live(self) -> bool:
        """Whether room that is not in use costs no time, neither to run nor to compile."""
        return False

    @property
    def earliest(self) -> Int[Array, " batch"] | None:
        """The first position after 0 at which each row's next pass may start. None allows any."""
        return None

    def commit(self, kept: Positions) -> Self:
        """Hears that no pass will start again at or before these positions, except at 0."""
        return self

    def move(self, sources: Positions, targets: Positions) -> Self:
        """Moves entries down to other indices, in rising order. A target at `PADDING` is none."""
        raise ModelError(f"A cache of the kind {type(self).__name__} cannot hold a tree.")

    def restarted(self) -> Self:
        """Lets a pass start anywhere, for the sake of timing it. Its results mean nothing."""
        return self

    def row_view(self, row: Array) -> "LayerState | None":
        """One row as the cache of a batch of one, if that is cheaper here than a copy."""
        return None

    def copy_row(self, source: Array, row: Array, length: Array) -> Self:
        """The cache with at least the first `length` positions of one row copied to another."""
        return copy_whole_row(self, source, row)


class LayerCache(LayerState, ABC):
    """The state of a layer of attention: its keys and values."""

    @abstractmethod
    def attend(self, qkv: Array, block: Block, how: Attention) -> tuple[Attended, Self]:
        """Stores each token's key and value, and then attends to all that the token sees.

        `qkv` is [batch, tokens, features]: the queries' heads, then the keys' and the values'.
        """

    def store(self, kv: Array, block: Block, how: Attention, *row: Array) -> Self:
        """Only stores each token's key and value."""
        return self.attend(self._with_queries(kv), block, how, *row)[1]

    @staticmethod
    def _with_queries(kv: Array) -> Array:
        """A query of zeros for each key. XLA drops the work on them, since nothing reads it."""
        return jnp.pad(kv, ((0, 0), (0, 0), (kv.shape[-1] // 2, 0)))


def take_row(tree: PyTree, row: Array) -> PyTree:
    """One row of each array, as a batch of one. A gather moves no other row between devices."""
    return jax.tree.map(lambda x: x if len(x) == 1 else x.at[row[None]].get(mode="clip"), tree)


def copy_whole_row(tree: PyTree, source: Array, row: Array) -> PyTree:
    put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
    return jax.tree.map(put, tree, take_row(tree, source))


@pytree
class OneRow(LayerCache):
    """One row of a batch's cache, as the cache of a batch of one. Nothing is copied."""

    whole: Any
    """A cache whose `attend` also takes a row."""
    row: Int[Array, ""]

    def attend(self, qkv: Array, block: Block, how: Attention) -> tuple[Attended, Self]:
        attended, whole = self.whole.attend(qkv, block, how, self.row)
        return attended, replace(self, whole=whole)

    def store(self, kv: Array, block: Block, how: Attention, *_: Array) -> Self:
        return replace(self, whole=self.whole.store(kv, block, how, self.row))


@pytree
class KeyValues(LayerCache):
    """One layer's cache on a CPU or a TPU."""

    keys: Float[Array, "batch heads capacity size"]
    values: Float[Array, "batch heads capacity size"]
    logical_axes: Axes = field(metadata={"static": True})

    @classmethod
    def empty(cls, shape: CacheShape) -> Self:
        sizes = shape.batch, shape.heads, shape.capacity, shape.head_size
        return cls(jnp.zeros(sizes, shape.dtype), jnp.zeros(sizes, shape.dtype), shape.axes(1))

    def attend(self, qkv: Array, block: Block, how: Attention) -> tuple[Attended, Self]:
        (_, kv_heads, capacity, size), at = self.keys.shape, in_ring(block.cache_indices, how.ring)
        new = _finite_values(split(qkv, block.positions, kv_heads, size, how), self.values.dtype)
        keys, values = _write(self.keys, new.keys, at), _write(self.values, new.values, at)

        def over(length: int) -> Attended:
            prefixes = [keys[:, :, :length]], [values[:, :, :length]]
            return definition.attend_to_cache(new.queries, *prefixes, block, how)

        attended = _over_prefix(over, _prefixes(capacity), block, how)
        return attended, replace(self, keys=keys, values=values)

    def move(self, sources: Positions, targets: Positions) -> Self:
        keys, values = (_write(x, _read(x, sources), targets) for x in (self.keys, self.values))
        return replace(self, keys=keys, values=values)


@pytree
class Pieces(LayerCache):
    """One layer's cache on a GPU: indices up to 512, up to 1,024, and so on, each an array.

    A GPU's compiler copies a slice before it multiplies it, and this way no prefix is a slice.
    """

    keys: tuple[PerHead, ...]
    values: tuple[PerHead, ...]
    logical_axes: Axes = field(metadata={"static": True})

    @classmethod
    def empty(cls, shape: CacheShape) -> Self:
        spans = itertools.pairwise([0, *_prefixes(shape.capacity)])
        sizes = [(shape.batch, shape.heads, end - start, shape.head_size) for start, end in spans]
        keys, values = (tuple(jnp.zeros(s, shape.dtype) for s in sizes) for _ in range(2))
        return cls(keys, values, shape.axes(1))

    def attend(self, qkv: Array, block: Block, how: Attention) -> tuple[Attended, Self]:
        (_, kv_heads, _, size), at = self.keys[0].shape, in_ring(block.cache_indices, how.ring)
        new = _finite_values(split(qkv, block.positions, kv_heads, size, how), self.values[0].dtype)
        ends = self._ends
        keys, values = self._put(self.keys, new.keys, at), self._put(self.values, new.values, at)

        def over(length: int) -> Attended:
            count = ends.index(length) + 1
            return definition.attend_to_cache(new.queries, keys[:count], values[:count], block, how)

        return _over_prefix(over, ends, block, how), replace(self, keys=keys, values=values)

    def move(self, sources: Positions, targets: Positions) -> Self:
        def moved(pieces: tuple[PerHead, ...]) -> tuple[PerHead, ...]:
            places = self._places(sources)
            holds = [(at < PADDING)[:, None, :, None] for at in places]
            return self._put(pieces, jnp.select(holds, list(map(_read, pieces, places))), targets)

        return replace(self, keys=moved(self.keys), values=moved(self.values))

    @property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(piece.shape[2] for piece in self.keys))

    def _places(self, at: Positions) -> list[Positions]:
        """The indices within each piece, with `PADDING` for those that lie in another."""
        spans = itertools.pairwise([0, *self._ends])
        return [jnp.where((start <= at) & (at < end), at - start, PADDING) for start, end in spans]

    def _put(self, pieces: tuple[PerHead, ...], new: PerHead, at: Positions) -> tuple[PerHead, ...]:
        return tuple(map(_write_scattered, pieces, itertools.repeat(new), self._places(at)))


@pytree
class Segments(LayerCache):
    """Stands in for a cache in training, where each row packs several whole sequences."""

    ids: Int[Array, "batch tokens"]
    """Equal for the tokens of one sequence, or `SHARED` for an opening that all of them have."""
    kv_heads: int = field(metadata={"static": True})
    head_size: int = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})

    SHARED: ClassVar[int] = -2

    def attend(self, qkv: Array, block: Block, how: Attention) -> tuple[Attended, Self]:
        positions = block.chain_positions("Training on packed sequences")
        new = split(qkv, positions, self.kv_heads, self.head_size, how)
        same = (self.ids[:, None] == self.ids[..., None]) | (self.ids[:, None] == self.SHARED)
        return self._attend(new, same & visible(positions, positions, how.window), how)

    def _attend(self, new: Projections, mask: Mask, how: Attention) -> tuple[Attended, Self]:
        """No token sees one that lies after it, so a part of the queries skips the later keys."""
        keys, values = new.keys.astype(self.dtype), new.values.astype(self.dtype)
        length, parts = mask.shape[1], []
        size = max(_FEWEST_QUERIES, math.ceil(length / _QUERY_PARTS))
        for start in range(0, length, size):
            own, seen = slice(start, start + size), slice(start + size)
            before = [keys[:, :, seen]], [values[:, :, seen]], mask[:, own, seen]
            parts.append(definition.attend(new.queries[:, :, own], *before, how))
        return jnp.concatenate(parts, 1), self


def _prefixes(capacity: int) -> list[int]:
    doublings = ((capacity - 1) // _SHORTEST).bit_length()
    return [*(_SHORTEST << i for i in range(doublings)), capacity]


def _over_prefix(
    over: Callable[[int], Attended], lengths: Sequence[int], block: Block, how: Attention
) -> Attended:
    """Attends over the shortest of these prefixes that holds the block and all before it."""
    at = block.cache_indices
    last = jnp.where(at < (PADDING if how.ring else lengths[-1]), at, 0).max()
    branches = [functools.partial(over, length) for length in lengths]
    return lax.switch((last >= jnp.array(lengths[:-1], jnp.int32)).sum(), branches)


def _finite_values(new: Projections, dtype: DTypeLike) -> Projections:
    """Moves the NaN or infinity of a value into its key, where the mask hides it.

    In a value it would spread: a hidden entry has weight 0, but 0 times NaN is NaN.
    """
    valid = jnp.isfinite(new.values.astype(dtype))
    keys, values = jnp.where(valid, new.keys, jnp.nan), jnp.where(valid, new.values, 0)
    return Projections(new.queries, keys, values)


def write_rows(buffer: Rows, new: Array, at: Positions) -> Array:
    """Stores each token's entry at its index. The cost grows with the tokens only, on a TPU too."""
    where = jnp.arange(len(buffer))[:, None], _distinct(at)
    return buffer.at[where].set(new.astype(buffer.dtype), mode="drop", unique_indices=True)


def read_rows(buffer: Rows, at: Positions) -> Array:
    """The entry at each index. An index outside the buffer gives the nearest entry."""
    return jax.vmap(lambda row, at: row.take(at, axis=0, mode="clip"))(buffer, at)


def _read(cache: PerHead, at: Positions) -> PerHead:
    return jax.vmap(lambda row, at: row.take(at, axis=1, mode="clip"))(cache, at)


def _write(cache: Array, new: Array, at: Array) -> Array:
    arguments = cache, new.astype(cache.dtype), at
    return lax.platform_dependent(*arguments, tpu=_write_masked, default=_write_scattered)


def _write_scattered(cache: Array, new: Array, at: Array) -> Array:
    rows, heads = jnp.ogrid[: cache.shape[0], : cache.shape[1]]
    where = rows[..., None], heads[..., None], _distinct(at)[:, None]
    return cache.at[where].set(new.astype(cache.dtype), mode="drop", unique_indices=True)


def _distinct(at: Array) -> Array:
    """Gives each padding token its own index, so that a GPU needs no loop and no atomics."""
    spare = PADDING + jnp.arange(at.shape[1], dtype=at.dtype)[None]
    return jnp.where(at < PADDING, at, spare)


def _write_masked(cache: Array, new: Array, at: Array) -> Array:
    """A TPU would scatter in a serial loop. A product with a one-hot matrix copies exactly, but
    would spread a NaN, so those are carried by a product of their own."""
    hits = (at[:, None] == jnp.arange(cache.shape[2])[None, :, None]).astype(new.dtype)
    moved, bad = (
        jnp.einsum("bct,bhtd->bhcd", hits, x.astype(new.dtype), precision="highest")
        for x in (jnp.where(jnp.isfinite(new), new, 0), ~jnp.isfinite(new))
    )
    return jnp.where(hits.any(-1)[:, None, :, None], jnp.where(bad > 0, jnp.nan, moved), cache)
