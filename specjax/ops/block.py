"""What one pass of a model reads."""

from typing import NamedTuple

from jaxtyping import Array, Int


class Block(NamedTuple):
    """The tokens of one pass, and the position of each. One at `PADDING` only fills the shape."""

    tokens: Int[Array, "batch tokens"]
    positions: Int[Array, "batch tokens"]
