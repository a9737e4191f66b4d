"""The formats of a layer's cache, and how plain JAX writes to one."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specjax.ops import native
from specjax.ops.paged import Pages

PADDING = 2**30
"""The position of a token that only fills a static shape. It lies past the end of every cache, so
JAX's own indexing drops the write."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyValues:
    """One layer's cache: [batch, heads, capacity, size], or panels for the CPU kernels."""

    keys: Array
    values: Array
    backend: str = field(metadata={"static": True})
    """"jax", "cudnn" (which has the capacity before the heads) or an instruction set."""
    sharded: bool = field(default=False, metadata={"static": True})

    @property
    def logical_axes(self) -> tuple[str | None, ...]:
        heads = "heads" if self.sharded else None
        return ("batch", None, heads) if self.backend == "cudnn" else ("batch", heads)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """Stands in for a cache in training, where each row packs several whole sequences."""

    ids: Int[Array, "batch tokens"]
    """Equal for the tokens of one sequence."""
    kv_heads: int = field(metadata={"static": True})
    head_size: int = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})


def empty_cache(
    batch: int,
    heads: int,
    capacity: int,
    size: int,
    dtype: DTypeLike,
    backend: str,
    sharded: bool = False,
) -> KeyValues | Pages:
    """A cache for weights of the given dtype. Its format decides which attention runs."""
    if backend == "pallas":
        return Pages.empty(batch, heads, capacity, size, dtype, sharded)
    if backend in ("jax", "cudnn"):
        # XLA's CPU backend would widen a whole 16-bit cache for each write, and narrow it again.
        dtype = jnp.float32 if jax.default_backend() == "cpu" else dtype
        middle = (capacity, heads) if backend == "cudnn" else (heads, capacity)
        keys = values = (batch, *middle, size)
        return KeyValues(jnp.zeros(keys, dtype), jnp.zeros(values, dtype), backend, sharded)
    width = native.panel_width(backend)
    return KeyValues(
        jnp.zeros((batch, heads, math.ceil(capacity / width), size, width), dtype),
        jnp.zeros((batch, heads, math.ceil(size / width), capacity, width), dtype),
        backend,
    )


def storable(queries: Array, keys: Array, values: Array, dtype: Any) -> tuple[Array, Array, Array]:
    """A hidden position has weight 0, but 0 times NaN is NaN. So a bad value moves into its key,
    where the mask does hide it."""
    sound = jnp.isfinite(values.astype(dtype))
    return queries, jnp.where(sound, keys, jnp.nan), jnp.where(sound, values, 0)


def write(cache: Array, new: Array, positions: Array) -> Array:
    arguments = cache, new.astype(cache.dtype), positions
    return lax.platform_dependent(*arguments, tpu=_write_masked, default=_write_scattered)


def _write_scattered(cache: Array, new: Array, positions: Array) -> Array:
    rows, heads = jnp.ogrid[: cache.shape[0], : cache.shape[1]]
    at = rows[..., None], heads[..., None], distinct(positions)[:, None]
    return cache.at[at].set(new, mode="drop", unique_indices=True)


def distinct(positions: Array) -> Array:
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
