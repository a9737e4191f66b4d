"""Matrices that were quantised before they were published, with their values as they are.

FP8, AWQ, GPTQ, compressed-tensors and MXFP4 all come to one form: a code of four or eight bits for
each weight, and a scale, with a zero point if the codes are integers, for each group of a row.
"""

import math
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree, UInt8

from specjax.ops import native, nibbles, xla
from specjax.ops.leaves import array_type, holds_floats
from specjax.ops.packed import Arena, Packed
from specjax.ops.weights import Compressed
from specjax.pytrees import pytree

Code = Literal["uint4", "uint8", "e2m1", "e4m3"]
BITS: dict[Code, int] = {"uint4": 4, "uint8": 8, "e2m1": 4, "e4m3": 8}


@pytree
class Coded(Compressed):
    """Each weight is (its code's number - its group's zero) * its group's scale."""

    codes: UInt8[Array | np.ndarray, "outputs bytes"]
    """Of two four-bit codes in a byte, the first is in the low half."""
    scales: Float[Array | np.ndarray, "outputs groups"]
    zeros: UInt8[Array | np.ndarray, "outputs groups"] | None
    code: Code = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.codes), self.codes.shape[1] * 8 // BITS[self.code]

    @classmethod
    def stacked(cls, blocks: Sequence[Self], shares: int = 1) -> Self:
        """Blocks of rows as one matrix on the host. No group spans two `shares` of a row."""
        groups = math.lcm(shares, *(block.scales.shape[1] for block in blocks))

        def finer(x: PyTree) -> PyTree:
            return None if x is None else np.repeat(x, groups // x.shape[1], 1)

        blocks = [replace(b, scales=finer(b.scales), zeros=finer(b.zeros)) for b in blocks]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)

    def for_kernels(self, isa: str, arena: Arena) -> Packed:
        """A panel has its codes in words of 32 bits, then its scales, then its zeros."""
        floats = (np.asarray(x, np.float32) for x in (self.scales, self.zeros) if x is not None)
        words = np.concatenate([x.view(np.uint32) for x in (np.asarray(self.codes), *floats)], 1)
        (outputs, depth), width = words.shape, native.panel_width(isa)
        words = np.pad(words, ((0, -outputs % width), (0, 0))).reshape(-1, width, depth)
        panels = arena.empty((len(words), depth, width), np.uint32)
        panels[:] = words.swapaxes(1, 2)
        held, layout = jax.device_put(panels, may_alias=True), (panels.shape, "uint32")
        return Packed(held, None, (outputs, self.shape[1]), isa, layout, self.code)

    def fault(self) -> str | None:
        if getattr(self.codes, "dtype", None) != jnp.uint8 or self.codes.ndim != 2:
            return f"its codes are {array_type(self.codes)}, not a matrix of uint8"
        if not holds_floats(self.scales) or self.scales.shape[:-1] != self.codes.shape[:-1]:
            return f"its scales are {array_type(self.scales)}, for {array_type(self.codes)}"
        return None

    def multiply(self, x: Array) -> Array:
        """The matrix is widened for each product, so this saves memory but not time."""
        return lax.platform_dependent(
            cpu=lambda: xla.multiply(x, self._widened()),
            default=lambda: xla.multiply(x, self._widened().astype(jnp.bfloat16)),
        )

    def take_rows(self, ids: Array) -> Array:
        return self.some_rows(ids.ravel())._widened().reshape(*ids.shape, -1)

    def _widened(self) -> Float[Array, "outputs inputs"]:
        codes = jnp.asarray(self.codes)
        codes = nibbles.halves(codes) if BITS[self.code] == 4 else codes
        numbers = _numbers(codes, self.code).reshape(*self.scales.shape, -1)
        if self.zeros is not None:
            numbers -= self.zeros[..., None].astype(jnp.float32)
        return (numbers * self.scales[..., None]).reshape(self.shape)


def _numbers(codes: Array, code: Code) -> Array:
    if code == "e4m3":
        return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
    if code != "e2m1":
        return codes.astype(jnp.float32)
    size = (codes & 7).astype(jnp.float32)  # these stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6
    size = jnp.maximum(size / 2, jnp.maximum(size - 2, 2 * size - 8))
    return jnp.where(codes < 8, size, -size)
