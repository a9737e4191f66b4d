"""Four-bit weights, with a signed byte for each group of 16 and one scale for each output.

That is 4.5 bits a weight, as in llama.cpp's Q4_0, whose groups of 32 each have a float16.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int8, UInt8

from specjax.errors import OptionError
from specjax.machine import Device
from specjax.ops import nibbles, xla
from specjax.ops.formats import int8
from specjax.ops.leaves import array_type, scales_fault
from specjax.ops.packed import Arena, Packed
from specjax.ops.pointwise import peak
from specjax.ops.trial import failure_of, quick_jit
from specjax.ops.weights import Quantized
from specjax.pytrees import pytree

_LOWEST, _HIGHEST, _LARGEST_FACTOR = -8, 7, 127
_REACHES = 7.0, 7.6, 7.9, 8.1, 8.3, 8.7
"""Each group tries putting its largest weight up to this many levels from 0. Above 8 it is clipped,
so that the others get a finer step. `round_group` in kernels/pack.h tries the same."""


@pytree
class Int4(Quantized):
    """Each weight is its level, from -8 to 7, times its group's factor and its output's scale."""

    pairs: UInt8[Array, "outputs half"]
    """Two neighbours' levels plus 8, the first in the low four bits."""
    factors: Int8[Array, "outputs groups"]
    scales: Float[Array, " outputs"]
    padding: int = field(metadata={"static": True})
    """The inputs that were added to fill the last group."""

    bits = 4.5

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.scales), 2 * self.pairs.shape[1] - self.padding

    @classmethod
    def for_vocabulary(cls) -> type[Quantized]:
        """An error in the output head goes straight into the logits."""
        return int8.Int8

    @classmethod
    def pack(cls, matrix: Array) -> "Int4":
        return cls._in_groups(matrix, nibbles.GROUP)

    @classmethod
    def pack_in_shares(cls, matrix: Array, shares: int) -> "Int4":
        """A group must lie on one device, so an odd size of share makes the groups smaller."""
        if (share := matrix.shape[1] // shares) % 2:
            raise OptionError(f"int4 cannot give each device {share} inputs, which is odd.")
        return cls._in_groups(matrix, math.gcd(share, nibbles.GROUP))

    @classmethod
    def _in_groups(cls, matrix: Array, size: int) -> "Int4":
        padding = -matrix.shape[1] % size
        rows = jnp.pad(matrix.astype(jnp.float32), ((0, 0), (0, padding)))
        scales = peak(jnp.abs(rows)) / (-_LOWEST * _LARGEST_FACTOR)
        groups = (rows / jnp.where(scales > 0, scales, 1)[:, None]).reshape(len(rows), -1, size)
        factors = _best_factors(groups)
        levels = (_levels(groups, factors) - _LOWEST).astype(jnp.uint8).reshape(len(rows), -1, 2)
        pairs = levels[..., 0] | levels[..., 1] << 4
        return cls(pairs, factors[..., 0].astype(jnp.int8), scales, padding)

    @classmethod
    def pack_for_kernels(cls, blocks: Sequence[np.ndarray], isa: str, arena: Arena) -> Packed:
        return Packed.pack(blocks, isa, arena, np.uint8, cls.bits)

    @classmethod
    def check_device(cls, device: Device) -> None:
        if device.platform == "gpu" and (fault := _trial_failure(device)):
            raise OptionError(
                f"int4's kernel does not work on this {device.device_kind}: {fault}. Use int8."
            )

    def fault(self) -> str | None:
        for name, dtype in ("pairs", "uint8"), ("factors", "int8"):
            array = getattr(self, name)
            if getattr(array, "dtype", None) != dtype or array.ndim != 2:
                return f"its {name} are {array_type(array)}, not a matrix of {dtype}"
        (outputs, half), (rows, groups) = self.pairs.shape, self.factors.shape
        if rows != outputs or not groups or half % groups:
            return f"its factors are {array_type(self.factors)}, for {array_type(self.pairs)}"
        return scales_fault(self.scales, outputs)

    def multiply(self, x: Array) -> Array:
        """For a round, a GPU's kernel widens the weights in registers. Otherwise XLA does it."""
        rows = jnp.pad(x.reshape(-1, x.shape[-1]), ((0, 0), (0, self.padding)))
        narrow = functools.partial(_by_definition, jnp.bfloat16)
        y = lax.platform_dependent(
            *(rows, self.pairs, self.factors),
            cpu=functools.partial(_by_definition, jnp.float32),
            cuda=_by_kernel if nibbles.suits(len(rows), self.pairs, self.factors) else narrow,
            default=narrow,
        )
        return (y * self.scales[None]).reshape(*x.shape[:-1], -1)

    def take_rows(self, ids: Array) -> Array:
        rows = _widen(xla.take(self.pairs, ids), xla.take(self.factors, ids))
        return rows[..., : self.shape[1]] * xla.take(self.scales[:, None], ids)


def _levels(groups: Array, factors: Array) -> Array:
    return jnp.round(groups / factors).clip(_LOWEST, _HIGHEST)


def _best_factors(groups: Float[Array, "outputs groups size"]) -> Float[Array, "outputs groups 1"]:
    """The factors with the least squared error, in which large weights count for more.

    Plain squared error would clip a model's few very large weights, which matter most. A factor's
    sign puts its group's largest weight on the side that reaches to -8.
    """
    largest = jnp.take_along_axis(groups, jnp.abs(groups).argmax(-1, keepdims=True), -1)
    importance = groups**2 + (groups**2).mean(-1, keepdims=True)
    best, least = jnp.ones_like(largest), jnp.full_like(largest, jnp.inf)
    for reach in _REACHES:
        size = jnp.ceil(jnp.abs(largest) / reach).clip(1, _LARGEST_FACTOR)
        factors = jnp.where(largest > 0, -size, size)
        misses = _levels(groups, factors) * factors - groups
        error = (misses**2 * importance).sum(-1, keepdims=True)
        best, least = jnp.where(error < least, factors, best), jnp.minimum(error, least)
    return best


def _widen(pairs: Array, factors: Array) -> Float[Array, "*outputs inputs"]:
    """The weights before their outputs' scales."""
    levels = nibbles.halves(pairs).astype(jnp.float32) + _LOWEST
    groups = levels.reshape(*factors.shape, -1) * factors[..., None].astype(jnp.float32)
    return groups.reshape(*pairs.shape[:-1], -1)


def _by_definition(dtype: type, x: Array, pairs: Array, factors: Array) -> Array:
    return xla.multiply(x, _widen(pairs, factors).astype(dtype))


@jax.custom_jvp
def _by_kernel(x: Array, pairs: Array, factors: Array) -> Array:
    """Pallas cannot transpose a kernel, so the derivative is the definition's."""
    return nibbles.multiply(x, pairs, factors)


_by_kernel.defjvps(
    lambda dx, _, x, *weights: _by_definition(jnp.bfloat16, dx, *weights), None, None
)


@functools.cache
def _trial_failure(device: Device) -> str | None:
    return failure_of(lambda: _largest_error(device), tolerance=0)


def _largest_error(device: Device) -> float:
    """How far the kernel is from the definition on a device, with each of its tiles of rows."""
    random, errors = np.random.default_rng(0), []
    pairs = random.integers(256, size=(256, 512), dtype=np.uint8)
    factors = random.integers(-32, 32, size=(256, 64), dtype=np.int8)
    ways = nibbles.multiply, functools.partial(_by_definition, jnp.float32)
    for rows in 5, 40:
        # Whole numbers this small are exact in bfloat16, and their sums in float32.
        x = random.integers(-8, 8, size=(rows, 1024)).astype(np.float32)
        given = jax.device_put((x, pairs, factors), device)
        found, expected = (np.asarray(quick_jit(way, device)(*given)) for way in ways)
        errors.append(np.abs(found - expected).max())
    return float(np.max(errors))
