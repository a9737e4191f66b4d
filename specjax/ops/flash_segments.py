"""Training's attention on a GPU: cuDNN's flash attention over packed sequences, in both passes."""

import functools
import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.machine import Device
from specjax.ops import fused
from specjax.ops.block import Block, Mask
from specjax.ops.caches import Segments
from specjax.ops.definition import Attended, Attention, Projections
from specjax.ops.trial import failure_of, quick_jit
from specjax.pytrees import register_distinct

_TILE = 64
"""The kernel's tile of queries. Rows whose length is no multiple of it take plain attention."""
_TOLERANCE = 0.02
"""Of the error's norm over the result's. bfloat16 gives about 0.005, and a wrong mask over 0.3."""


@register_distinct
@dataclass(frozen=True)
class FlashSegments(Segments):
    """`Segments` whose scores never reach memory."""

    def _attend(
        self, new: Projections, mask: Mask, how: Attention
    ) -> tuple[Attended, "FlashSegments"]:
        if mask.shape[1] % _TILE:
            return super()._attend(new, mask, how)
        queries, keys, values = (x.swapaxes(1, 2).astype(self.dtype) for x in new)
        attended = jax.nn.dot_product_attention(
            queries,
            keys,
            values,
            mask=mask[:, None],
            scale=how.scale,
            is_causal=True,  # as the mask is too, but this lets the kernel skip whole tiles
            implementation="cudnn",
        )
        return attended.reshape(*mask.shape[:2], -1).astype(jnp.float32), self


def fastest_segments(shape: fused.Shape, device: Device) -> type[Segments]:
    """cuDNN's, if it suits these heads and gives the right gradient on this device."""
    if fused.why_unsuited("cudnn", shape, device):
        return Segments
    if fault := _trial_failure(shape, device):
        warnings.warn(
            f"Training is using plain attention, which is slower, since cudnn does not work on "
            f"this {device.device_kind}: {fault}.",
            stacklevel=2,
        )
    return Segments if fault else FlashSegments


@functools.cache
def _trial_failure(shape: fused.Shape, device: Device) -> str | None:
    return failure_of(lambda: largest_error(shape, device), _TOLERANCE)


def largest_error(shape: fused.Shape, device: Device) -> float:
    """How far the result or its gradient is from float32's, on rows that are packed differently."""
    random, at = np.random.default_rng(0), np.arange(2 * _TILE, dtype=np.int32)[None]
    lengths = np.array([[50], [2 * _TILE]], np.int32)
    ids, positions = divmod(at, lengths)
    heads = shape.heads + 2 * shape.kv_heads, shape.heads
    given = [random.standard_normal((*ids.shape, n * shape.size), np.float32) for n in heads]

    def both_passes(kind: type[Segments], dtype: str, qkv: Array, cotangent: Array) -> list[Array]:
        cache = kind(jnp.asarray(ids), shape.kv_heads, shape.size, dtype)
        block = Block(jnp.zeros_like(positions), jnp.asarray(positions))
        out, back = jax.vjp(lambda x: cache.attend(x, block, Attention(shape.size**-0.5))[0], qkv)
        return [out, *back(cotangent)]

    found, expected = (
        quick_jit(functools.partial(both_passes, *way), device)(*jax.device_put(given, device))
        for way in ((FlashSegments, shape.dtype), (Segments, "float32"))
    )
    pairs = zip(*jax.device_get((found, expected)), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
