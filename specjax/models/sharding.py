"""The decoder over a mesh, after Megatron-LM.

Each device holds some of the heads and of the MLP, and runs the ordinary decoder on them. The two
products that leave a block are summed over the devices, and the logits are gathered. Weights and
caches never move. Each device has some whole experts, and all of a recurrent mixer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from specjax.errors import OptionError
from specjax.mesh import MODEL, Axes, shardings, spec
from specjax.models.config import Config
from specjax.ops.linear import multiply, take_rows
from specjax.ops.pointwise import GATED
from specjax.ops.weights import Compressed, Matrix, Quantized, round_to
from specjax.placement import Placement
from specjax.pytrees import pytree

_TENSORS: dict[str, Axes] = {
    "embedding": ("vocab", None),
    "head": ("vocab", None),
    "qkv": ("heads", None),
    "output": (None, "heads"),
    "up": ("mlp", None),
    "down": (None, "mlp"),
    "sinks": ("sinks", None),
    "experts_up": ("experts", None),
    "experts_down": ("experts", None),
}
"""The logical axes of each matrix's outputs and inputs. A bias is cut as the outputs are, and
tensors that are not listed stay whole."""


@pytree
class RowParallel(Matrix):
    """Inside `jax.shard_map`: this device's share of a matrix's inputs. The products are summed."""

    part: Array | Compressed

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    def multiply(self, x: Array) -> Array:
        return jax.lax.psum(multiply(x, self.part), MODEL)


@pytree
class ColumnParallel(Matrix):
    """Inside `jax.shard_map`: this device's share of a matrix's outputs. The products are gathered.

    The shares together may have more rows than the matrix's own `outputs`.
    """

    part: Array | Compressed
    outputs: int = field(metadata={"static": True})

    def multiply(self, x: Array) -> Array:
        y = jax.lax.all_gather(multiply(x, self.part), MODEL, axis=x.ndim - 1, tiled=True)
        return y[..., : self.outputs]

    def take_rows(self, ids: Array) -> Array:
        owner, row = jnp.divmod(ids.clip(0, self.outputs - 1), self.part.shape[0])
        mine = (owner == jax.lax.axis_index(MODEL))[..., None]
        return jax.lax.psum(jnp.where(mine, take_rows(self.part, row), 0), MODEL)


@dataclass(frozen=True)
class Layout:
    """How a model is cut over a mesh. With one shard, every device has all of it.

    Its `repr` is part of the key of stored calibrations.
    """

    mesh: Mesh
    shards: int

    @classmethod
    def of(cls, placement: Placement) -> "Layout | None":
        return None if placement.mesh is None else cls(placement.mesh, placement.shards)

    def check(self, config: Config, name: str) -> None:
        obstacles = {
            "norms its queries over all heads together": config.joint_qk_norm,
            "has layers with different heads": config.overrides,
        }
        if self.shards > 1 and (obstacle := next(filter(obstacles.get, obstacles), None)):
            raise OptionError(
                f'{name} {obstacle}, so it cannot be split over "model". Use a mesh with "data" '
                "alone."
            )
        if not _divides(config, self.shards):
            experts = f", and {config.experts.count} experts" if config.experts else ""
            sizes = [str(n) for n in range(1, config.heads + 1) if _divides(config, n)]
            raise OptionError(
                f"A mesh with model={self.shards} does not divide {name}, which has {config.heads} "
                f"heads, {config.kv_heads} key-value heads and an MLP of {config.mlp_width}"
                f"{experts}. These sizes do: {', '.join(sizes)}."
            )

    def axes(self, name: str) -> Axes:
        whole = None, None
        return _TENSORS.get(name.split(".")[-2], whole) if self.shards > 1 else whole

    def order(self, config: Config, name: str, rows: int) -> np.ndarray:
        """Which of a tensor's rows each stored row is.

        A shard needs its part of each stacked projection. Key-value heads that are fewer than the
        shards are repeated, and the vocabulary is padded with its last row.
        """
        axis = self.axes(name)[0]
        if axis == "vocab":
            return np.minimum(np.arange(rows + -rows % self.shards), rows - 1)
        if axis == "mlp":
            parts = np.arange(rows).reshape(1 + (config.activation in GATED), self.shards, -1)
            return parts.swapaxes(0, 1).ravel()
        if axis == "heads":
            heads = np.arange(rows).reshape(-1, config.head_size)
            stacked = np.split(heads, [-2 * config.kv_heads, -config.kv_heads])
            wide = (x.repeat(math.ceil(self.shards / len(x)), 0) for x in stacked)
            return np.concatenate([x.reshape(self.shards, -1) for x in wide], 1).ravel()
        return np.arange(rows)

    def stored_rows(self, config: Config, name: str, stored: int) -> np.ndarray:
        """The inverse of `order`: where each of a tensor's own rows is among those `stored`."""
        qkv = config.weight_shape("qkv")[0]
        rows = {"vocab": config.vocab_size, "heads": qkv}.get(str(self.axes(name)[0]), stored)
        return np.unique(self.order(config, name, rows), return_index=True)[1]

    def read(
        self, config: Config, name: str, blocks: Sequence[np.ndarray], dtype: DTypeLike
    ) -> Array:
        """Shards a tensor that is given as blocks of rows. Only this host's shards are read."""
        starts = np.cumsum([0, *map(len, blocks)])
        order = self.order(config, name, starts[-1])

        def shard(index: PyTree) -> np.ndarray:
            rows = order[index[0]]
            owners = np.searchsorted(starts, rows, "right") - 1
            used = np.unique(owners)
            pieces = (blocks[i][:, *index[1:]][rows[owners == i] - starts[i]] for i in used)
            return np.concatenate([piece.astype(dtype, copy=False) for piece in pieces])

        shape = len(order), *blocks[0].shape[1:]
        sharding = NamedSharding(self.mesh, spec(self.mesh, self.axes(name), shape))
        return jax.make_array_from_callback(shape, sharding, shard)

    def quantize(self, name: str, matrix: Array, kind: type[Quantized]) -> Quantized:
        """Rounds a sharded matrix where it lies, since a scale may depend on several devices."""
        given = kind, matrix, self.shards if self.axes(name)[1] else 1
        places = shardings(self.mesh, self.specs(name, round_to.eval_shape(*given)))
        return jax.jit(round_to, static_argnums=(0, 2), out_shardings=places)(*given)

    def specs(self, name: str, weight: Array | Compressed) -> PyTree:
        """How one tensor's arrays are cut."""
        if isinstance(weight, Compressed):
            return weight.specs(self.mesh, self.axes(name))
        return spec(self.mesh, self.axes(name), weight.shape)

    def all_specs(self, weights: PyTree) -> PyTree:
        return _by_name(self.specs, weights)

    def parallel(self, config: Config, weights: PyTree) -> PyTree:
        """One device's weights, with those matrices wrapped whose products need the others."""

        def wrap(name: str, weight: Array | Compressed) -> Array | Matrix:
            outputs, inputs = self.axes(name)
            if outputs == "vocab":
                return ColumnParallel(weight, config.vocab_size)
            return RowParallel(weight) if inputs and name.endswith("weight") else weight

        return _by_name(wrap, weights)


def _divides(config: Config, shards: int) -> bool:
    grouped = config.kv_heads % shards == 0 or shards % config.kv_heads == 0
    sizes = config.heads, config.mlp_width, config.experts.count if config.experts else 0
    return grouped and all(size % shards == 0 for size in sizes)


def _by_name(function: Callable[[str, PyTree], PyTree], weights: PyTree) -> PyTree:
    flat = traverse_util.flatten_dict(weights).items()
    named = {path: function(".".join(map(str, path)), weight) for path, weight in flat}
    return traverse_util.unflatten_dict(named)
