"""The decoder over a mesh, after Megatron-LM.

Each device holds some of the heads and of the MLP, and runs the ordinary decoder on them. The two
products that leave a block are summed over the devices, and the logits are gathered. Weights and
caches never move.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax import ops
from specjax.errors import OptionError
from specjax.mesh import row_specs, spec
from specjax.models.config import Config
from specjax.ops.pointwise import GATED
from specjax.placement import Placement

_TENSORS: dict[str, tuple[str | None, str | None]] = {
    "embedding": ("vocab", None),
    "head": ("vocab", None),
    "qkv": ("heads", None),
    "output": (None, "heads"),
    "up": ("mlp", None),
    "down": (None, "mlp"),
}
"""The logical axes of each matrix. A bias or a scale follows the first. The rest are whole."""


@dataclass(frozen=True)
class Layout:
    """A model's place on a mesh. With one shard, every device has all of it."""

    mesh: Mesh
    shards: int

    @classmethod
    def of(cls, placement: Placement) -> "Layout | None":
        return None if placement.mesh is None else cls(placement.mesh, placement.shards)

    def check(self, config: Config, name: str) -> None:
        if not _divides(config, self.shards):
            sizes = [str(n) for n in range(1, config.heads + 1) if _divides(config, n)]
            raise OptionError(
                f"A mesh with model={self.shards} does not divide {name}, which has {config.heads} "
                f"heads, {config.kv_heads} key-value heads and an MLP of {config.mlp_width}. These "
                f"sizes do: {', '.join(sizes)}."
            )

    def axes(self, name: str) -> tuple[str | None, ...]:
        return _TENSORS.get(name.split(".")[-2], ()) if self.shards > 1 else ()

    def order(self, config: Config, name: str, rows: int) -> np.ndarray:
        """Which of a tensor's rows each stored row is.

        A shard needs its part of each stacked projection. Key-value heads that are fewer than the
        shards are repeated, and the vocabulary is padded with its last row.
        """
        axis = (*self.axes(name), None)[0]
        if axis == "vocab":
            return np.minimum(np.arange(rows + -rows % self.shards), rows - 1)
        if axis == "mlp":
            parts = np.arange(rows).reshape(1 + (config.activation in GATED), self.shards, -1)
            return parts.swapaxes(0, 1).ravel()
        if axis == "heads":
            heads = np.arange(rows).reshape(-1, config.head_size)
            stacked = np.split(heads, [config.heads, config.heads + config.kv_heads])
            wide = (x.repeat(math.ceil(self.shards / len(x)), 0) for x in stacked)
            return np.concatenate([x.reshape(self.shards, -1) for x in wide], 1).ravel()
        return np.arange(rows)

    def places(self, config: Config, name: str, stored: int) -> np.ndarray:
        """The other way: where each of a tensor's rows is stored."""
        own = {
            "vocab": config.vocab_size,
            "heads": (config.heads + 2 * config.kv_heads) * config.head_size,
        }
        rows = own.get(str((*self.axes(name), None)[0]), stored)
        return np.unique(self.order(config, name, rows), return_index=True)[1]

    def read(
        self, config: Config, name: str, blocks: Sequence[np.ndarray], dtype: Any
    ) -> jax.Array:
        """From blocks of rows, which may be views of files. Only this host's shards are read."""
        starts = np.cumsum([0, *map(len, blocks)])
        order = self.order(config, name, starts[-1])

        def shard(index: Any) -> np.ndarray:
            rows = order[index[0]]
            owners = np.searchsorted(starts, rows, "right") - 1
            used = np.unique(owners)
            pieces = (blocks[i][:, *index[1:]][rows[owners == i] - starts[i]] for i in used)
            return np.concatenate([piece.astype(dtype, copy=False) for piece in pieces])

        shape = len(order), *blocks[0].shape[1:]
        sharding = NamedSharding(self.mesh, spec(self.mesh, self.axes(name), shape))
        return jax.make_array_from_callback(shape, sharding, shard)

    def specs(self, name: str, weight: Any) -> Any:
        return jax.tree.map(lambda x: spec(self.mesh, self.axes(name), x.shape), weight)

    def all_specs(self, weights: Any) -> Any:
        return _by_name(self.specs, weights)

    def run(
        self, config: Config, forward: Callable[..., Any], weights: Any, head: Any, *inputs: Any
    ) -> Any:
        """`forward(weights, head, tokens, positions, cache)` on each device's part."""

        def local(weights: Any, *rest: Any) -> Any:
            return forward(_by_name(lambda n, w: self._marked(config, n, w), weights), *rest)

        rows, _, cache = specs = row_specs(self.mesh, inputs)
        return jax.shard_map(
            local,
            mesh=self.mesh,
            in_specs=(self.all_specs(weights), PartitionSpec(), *specs),
            out_specs=(rows, rows, cache),
            check_vma=False,
        )(weights, head, *inputs)

    def _marked(self, config: Config, name: str, weight: Any) -> Any:
        """The matrices whose products need the other devices."""
        outputs, inputs = self.axes(name) or (None, None)
        if outputs == "vocab":
            return ops.SomeOutputs(weight, config.vocab_size)
        return ops.SomeInputs(weight) if inputs and name.endswith("weight") else weight


def _divides(config: Config, shards: int) -> bool:
    grouped = config.kv_heads % shards == 0 or shards % config.kv_heads == 0
    return grouped and config.heads % shards == 0 and config.mlp_width % shards == 0


def _by_name(function: Callable[[str, Any], Any], weights: Any) -> Any:
    flat = traverse_util.flatten_dict(weights).items()
    named = {path: function(".".join(map(str, path)), weight) for path, weight in flat}
    return traverse_util.unflatten_dict(named)
