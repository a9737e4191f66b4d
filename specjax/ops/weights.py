"""The seam for weight formats. Every weight matrix has the logical shape [outputs, inputs]."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from specjax.machine import Device
from specjax.mesh import Axes, spec
from specjax.ops import xla
from specjax.ops.packed import Arena, Packed
from specjax.ops.reordered import Reordered


class Matrix(ABC):
    """A pytree that stands in for a plain matrix."""

    @abstractmethod
    def multiply(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        """x @ matrix.T, in float32."""

    def take_rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        """Rows of the matrix, in float32, for an embedding. Ids outside it are clipped."""
        raise NotImplementedError(f"{type(self).__name__} cannot hold an embedding.")


class Compressed(Matrix):
    """A matrix that is held in fewer bits than a float has.

    On a mesh, each device calls the methods on its own part of the arrays. Register a subclass with
    `pytrees.register_distinct` if its fields are like another format's.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs], worked out from the arrays so that it is true of a part too."""

    def some_rows(self, ids: Int[Array, " rows"]) -> Self:
        """The matrix of these rows, in this format. By default each array leads with the rows."""
        return jax.tree.map(lambda x: xla.take(x, ids), self)

    def fault(self) -> str | None:
        """Why the arrays are not of this format, as can follow `jax.tree.unflatten`."""
        return None

    def specs(self, mesh: Mesh, axes: Axes) -> PyTree:
        """How each array is sharded, given the logical axes of the outputs and the inputs.

        By default an array's first axis is cut as the outputs are, and its second as the inputs.
        """
        return jax.tree.map(lambda x: spec(mesh, axes, x.shape), self)


class Quantized(Compressed):
    """A format that `load(quantize=)` can round matrices to. Each is named in `formats.FORMATS`."""

    bits: ClassVar[float]
    """The size of one weight, for the check that a model fits in memory."""

    @classmethod
    @abstractmethod
    def pack(cls, matrix: Float[Array, "outputs inputs"]) -> Self:
        """Rounds a matrix. This runs under `jax.jit`."""

    @classmethod
    def pack_in_shares(cls, matrix: Float[Array, "outputs inputs"], shares: int) -> Self:
        """Rounds a matrix whose inputs are cut among so many devices."""
        return cls.pack(matrix)

    @classmethod
    def for_vocabulary(cls) -> type["Quantized"]:
        """The format of the embedding and the output head, in a model of this format."""
        return cls

    @classmethod
    def check_device(cls, device: Device) -> None:
        """Raises `OptionError` if the format's products are wrong or cannot run on a device."""

    @classmethod
    def pack_for_kernels(cls, blocks: Sequence[np.ndarray], isa: str, arena: Arena) -> "Weight":
        """Rounds blocks of rows for the CPU kernels. By default the format runs on JAX there."""
        return round_to(cls, np.concatenate(blocks))


Weight = Array | Compressed | Packed | Reordered


@jax.jit(static_argnums=(0, 2))
def round_to(kind: type[Quantized], matrix: Array, shares: int = 1) -> Quantized:
    """`kind.pack`, compiled once for each shape. `jax.jit` of a bound method would keep nothing."""
    return kind.pack(matrix) if shares == 1 else kind.pack_in_shares(matrix, shares)
