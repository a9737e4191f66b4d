"""Random keys that depend on a row's own history alone, not on its batch."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Key

from specjax.loops import short_scan


class Purpose(IntEnum):
    """Noise that chose a draft must not also judge it, so each use has a stream of its own."""

    DRAFT = 0
    VERIFY = 1
    POSITION = 2
    """Shared on purpose by draft and target, and by every round that reaches the position."""


class Keys(NamedTuple):
    """The noise of one row in one round. No two rounds start at the same length."""

    row: Key[Array, "*batch"]
    length: Int[Array, "*batch"]

    def key(self, purpose: int, slot: ArrayLike = 0) -> Key[Array, ""]:
        # As a scan, since the cipher is a large part of what a round has to compile.
        parts = jnp.stack([jnp.int32(part) for part in (self.length, int(purpose), slot)])
        key, _ = short_scan(lambda key, x: (jax.random.fold_in(key, x), None), self.row, parts)
        return key
