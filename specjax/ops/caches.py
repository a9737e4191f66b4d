"""The plain formats of a layer's cache, and how to write to one."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.ops.heads import PADDING, Heads, Mixed, PerHead, Positions, attend_causally, split

_SHORTEST = 512
"""The least of a cache that plain JAX reads. Each doubling from there is one more branch."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyValues:
    """One layer's cache on a CPU or a TPU."""

    keys: Float[Array, "batch heads capacity size"]
    values: Float[Array, "batch heads capacity size"]
    sharded: bool = field(default=False, metadata={"static": True})

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, size: int, dtype: DTypeLike, shards: int
    ) -> "KeyValues":
        shape = batch, heads, capacity, size
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), shards > 1)

    @property
    def logical_axes(self) -> tuple[str | None, ...]:
        return "batch", "heads" if self.sharded else None

    def attend(self, qkv: Array, positions: Positions, heads: Heads) -> tuple[Mixed, "KeyValues"]:
        _, kv_heads, capacity, size = self.keys.shape
        parts = split(qkv, positions, kv_heads, size, heads)
        queries, keys, values = _storable(*parts, self.values.dtype)
        keys, values = _write(self.keys, keys, positions), _write(self.values, values, positions)

        def over(length: int) -> Mixed:
            prefixes = [keys[:, :, :length]], [values[:, :, :length]]
            return attend_causally(queries, *prefixes, positions, heads)

        return _shortest(over, _prefixes(capacity), positions), replace(
            self, keys=keys, values=values
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pieces:
    """One layer's cache on a GPU: positions up to 512, up to 1,024, and so on, each an array.

    A GPU's compiler copies a slice before it multiplies it, and this way no prefix is a slice.
    """

    keys: tuple[PerHead, ...]
    values: tuple[PerHead, ...]
    sharded: bool = field(default=False, metadata={"static": True})

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, size: int, dtype: DTypeLike, shards: int
    ) -> "Pieces":
        spans = itertools.pairwise([0, *_prefixes(capacity)])
        shapes = [(batch, heads, end - start, size) for start, end in spans]
        keys, values = (tuple(jnp.zeros(shape, dtype) for shape in shapes) for _ in range(2))
        return cls(keys, values, shards > 1)

    @property
    def logical_axes(self) -> tuple[str | None, ...]:
        return "batch", "heads" if self.sharded else None

    def attend(self, qkv: Array, positions: Positions, heads: Heads) -> tuple[Mixed, "Pieces"]:
        _, kv_heads, _, size = self.keys[0].shape
        parts = split(qkv, positions, kv_heads, size, heads)
        queries, new_keys, new_values = _storable(*parts, self.values[0].dtype)
        ends = list(itertools.accumulate(piece.shape[2] for piece in self.keys))
        places = [
            jnp.where((start <= positions) & (positions < end), positions - start, PADDING)
            for start, end in itertools.pairwise([0, *ends])
        ]
        keys, values = (
            tuple(_write_scattered(piece, new, at) for piece, at in zip(old, places, strict=True))
            for old, new in [(self.keys, new_keys), (self.values, new_values)]
        )

        def over(length: int) -> Mixed:
            count = ends.index(length) + 1
            return attend_causally(queries, keys[:count], values[:count], positions, heads)

        return _shortest(over, ends, positions), replace(self, keys=keys, values=values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """Stands in for a cache in training, where each row packs several whole sequences."""

    ids: Int[Array, "batch tokens"]
    """Equal for the tokens of one sequence."""
    kv_heads: int = field(metadata={"static": True})
    head_size: int = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})


def _prefixes(capacity: int) -> list[int]:
    doublings = ((capacity - 1) // _SHORTEST).bit_length()
    return [*(_SHORTEST << i for i in range(doublings)), capacity]


def _shortest(over: Callable[[int], Mixed], lengths: Sequence[int], positions: Positions) -> Mixed:
    """Attends over the shortest of these prefixes that holds every row."""
    last = jnp.where(positions < lengths[-1], positions, 0).max()
    branches = [functools.partial(over, length) for length in lengths]
    return lax.switch((last >= jnp.array(lengths[:-1], jnp.int32)).sum(), branches)


def _storable(queries: Array, keys: Array, values: Array, dtype: Any) -> tuple[Array, Array, Array]:
    """A hidden position has weight 0, but 0 times NaN is NaN. So a bad value moves into its key,
    where the mask does hide it."""
    sound = jnp.isfinite(values.astype(dtype))
    return queries, jnp.where(sound, keys, jnp.nan), jnp.where(sound, values, 0)


def write_rows(
    buffer: Float[Array, "batch capacity *entry"],
    new: Float[Array, "batch tokens *entry"],
    positions: Positions,
) -> Float[Array, "batch capacity *entry"]:
    """Stores each token's entry at its position. The cost is by the tokens, on a TPU too."""
    at = jnp.arange(len(buffer))[:, None], _distinct(positions)
    return buffer.at[at].set(new.astype(buffer.dtype), mode="drop", unique_indices=True)


def _write(cache: Array, new: Array, positions: Array) -> Array:
    arguments = cache, new.astype(cache.dtype), positions
    return lax.platform_dependent(*arguments, tpu=_write_masked, default=_write_scattered)


def _write_scattered(cache: Array, new: Array, positions: Array) -> Array:
    rows, heads = jnp.ogrid[: cache.shape[0], : cache.shape[1]]
    at = rows[..., None], heads[..., None], _distinct(positions)[:, None]
    return cache.at[at].set(new.astype(cache.dtype), mode="drop", unique_indices=True)


def _distinct(positions: Array) -> Array:
    """With indices that are known to differ, padding's too, a GPU needs no loop and no atomics."""
    spare = PADDING + jnp.arange(positions.shape[1], dtype=positions.dtype)[None]
    return jnp.where(positions < PADDING, positions, spare)


def _write_masked(cache: Array, new: Array, positions: Array) -> Array:
    """A TPU would scatter in a serial loop. A product with a one-hot matrix copies exactly, but
    would spread a NaN, so those are carried by a product of their own."""
    hits = (positions[:, None] == jnp.arange(cache.shape[2])[None, :, None]).astype(new.dtype)
    moved, bad = (
        jnp.einsum("bct,bhtd->bhcd", hits, x.astype(new.dtype), precision="highest")
        for x in (jnp.where(jnp.isfinite(new), new, 0), ~jnp.isfinite(new))
    )
    return jnp.where(hits.any(-1)[:, None, :, None], jnp.where(bad > 0, jnp.nan, moved), cache)
