"""Attention on a GPU, through cuDNN's flash attention, which reads each row's live length."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.ops.caches import write_rows
from specjax.ops.heads import Heads, Mixed, Positions, split, visible
from specjax.ops.screening import FirstBad, none_bad, screen

_TILE = 128
"""A capacity is a multiple of the kernel's tile of keys, which also aligns the mask's rows."""


def objection(device: Any, size: int, dtype: DTypeLike, cap: float | None) -> str | None:
    """Why cuDNN cannot serve such heads on a device, if it cannot."""
    if device.platform != "gpu":
        return "it needs a GPU"
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not generation.isdecimal() or int(generation) < 8:
        return "it needs an NVIDIA GPU from Ampere on"
    if jnp.dtype(dtype) == jnp.float32:
        return "it needs bfloat16 or float16"
    if size % 8 or size > (widest := 128 if int(generation) == 8 else 256):
        return f"on this GPU it takes heads of 8n features up to {widest}, not {size}"
    return "it has no soft cap" if cap else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CudnnCache:
    """One layer's cache, in the order that the kernel reads."""

    keys: Float[Array, "batch capacity heads size"]
    values: Float[Array, "batch capacity heads size"]
    first_bad: FirstBad
    sharded: bool = field(default=False, metadata={"static": True})

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, size: int, dtype: DTypeLike, shards: int
    ) -> "CudnnCache":
        shape = batch, math.ceil(capacity / _TILE) * _TILE, heads, size
        keys, values = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
        return cls(keys, values, none_bad(batch, shards), shards > 1)

    @property
    def logical_axes(self) -> tuple[str | None, ...]:
        return "batch", None, "heads" if self.sharded else None

    def attend(self, qkv: Array, positions: Positions, heads: Heads) -> tuple[Mixed, "CudnnCache"]:
        (batch, tokens), (_, capacity, kv_heads, size) = positions.shape, self.keys.shape
        parts, dtype = split(qkv, positions, kv_heads, size, heads), self.keys.dtype
        (queries, keys, values), first_bad = screen(parts, positions, self.first_bad, dtype)
        keys = write_rows(self.keys, keys, positions)
        values = write_rows(self.values, values, positions)
        at = jnp.where(positions < capacity, positions, 0)
        # A lone query sees all of its row's length. A block takes a mask, since `is_causal` would
        # align its first query with the first key. Any mask inside the block would do as well.
        alone = tokens == 1 and heads.window is None
        mask = None if alone else visible(at, jnp.arange(capacity)[None], heads.window)[:, None]
        lengths = at.max(-1).astype(jnp.int32) + 1
        mixed = _kernel(heads.scale, queries, keys, values, mask, lengths)
        mixed = mixed.reshape(batch, tokens, -1).astype(jnp.float32)
        return mixed, CudnnCache(keys, values, first_bad, self.sharded)


def _attention(
    implementation: Any,
    scale: float,
    queries: Array,
    keys: Array,
    values: Array,
    mask: Bool[Array, "batch 1 tokens capacity"] | None,
    lengths: Int[Array, " batch"],
) -> Array:
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=mask,
        scale=scale,
        query_seq_lengths=jnp.full_like(lengths, queries.shape[1]),
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _kernel(scale: float, *arrays: Any) -> Array:
    return _attention("cudnn", scale, *arrays)


@_kernel.defjvp
def _plain_derivative(scale: float, arrays: Any, tangents: Any) -> tuple[Array, Array]:
    """A GPU's default model can be differentiated at any shape, which cuDNN's own rule cannot."""
    return jax.jvp(
        lambda *qkv: _attention("xla", scale, *qkv, *arrays[3:]), arrays[:3], tangents[:3]
    )
