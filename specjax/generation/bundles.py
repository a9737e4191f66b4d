"""A batch's small arrays as one, since each transfer from a GPU takes 0.15 ms however small."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

T = TypeVar("T")

_WORD = np.dtype(np.uint32)


def bundle(tree: PyTree) -> UInt32[Array, "batch words"]:
    """The bits of arrays that lead with the batch, side by side. No type is shorter than a word."""
    return jnp.hstack([x.reshape(len(x), -1).view(_WORD) for x in jax.tree.leaves(tree)])


def unbundle(words: np.ndarray, like: T) -> T:
    """The inverse on the host, given arrays of the same shapes and types."""
    leaves, structure = jax.tree.flatten(like)
    widths = [math.prod(x.shape[1:]) * x.dtype.itemsize // _WORD.itemsize for x in leaves]
    parts = zip(np.split(words, np.cumsum(widths[:-1]), 1), leaves, strict=True)
    return jax.tree.unflatten(structure, [part.view(x.dtype).reshape(x.shape) for part, x in parts])
