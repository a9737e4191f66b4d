"""Where a model runs: its platform, its mesh and the hosts of that mesh.

`load` makes one `Placement`, and the model carries it. Other code asks that object to place an
array, and gets the array back as it is if there is no mesh.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, PyTree

from specjax import mesh as axes
from specjax.hosts import Hosts
from specjax.machine import CUBLAS_UNTUNED, Device, default_device

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    """A static field of each loaded model. Without a mesh, its methods leave arrays as they are."""

    platform: str
    """One of "cpu", "gpu" and "tpu". It decides the caches, the kernels and the loops."""
    mesh: Mesh | None = None
    shards: int = 1
    """The number of devices that each matrix is split over. At 1, each has the whole model."""

    @classmethod
    def on(cls, mesh: axes.MeshLike = None, replicate: bool = False) -> "Placement":
        """The placement for a user's choice of mesh, or for JAX's default device."""
        devices = axes.make_mesh(mesh)
        shards = 1 if replicate else axes.ways(devices, "heads")
        return cls(default_device(devices).platform, devices, shards)

    def replicated(self) -> "Placement":
        """The same devices, each with the whole model."""
        return replace(self, shards=1)

    def following(self, weights: PyTree) -> "Placement":
        """This placement with the platform that the weights are on, if they say.

        JAX rebuilds a pytree whenever it moves or traces it. A model that calls this when it is
        built follows `jax.device_put`, and keeps its platform under `jax.jit`.
        """
        device = device_of(weights)
        return self if device is None else replace(self, platform=device.platform)

    @property
    def device(self) -> Device:
        """This host's first device, which stands for the others in checks of memory."""
        return default_device(self.mesh)

    @property
    def hosts(self) -> Hosts:
        return Hosts.of(self.mesh)

    def ways(self, axis: str) -> int:
        """The number of parts that a logical axis is cut into."""
        return axes.ways(self.mesh, axis)

    def row_specs(self, tree: PyTree) -> PyTree:
        """For `put`: the specs that give each row of a batch to its own devices."""
        return self.mesh and axes.row_specs(self.mesh, tree)

    def by_rows(self, tree: T) -> T:
        """Inside `jax.jit`: keeps each row of a batch on its own devices."""
        if self.mesh is None:
            return tree
        shardings = axes.shardings(self.mesh, self.row_specs(tree))
        return jax.lax.with_sharding_constraint(tree, shardings)

    def map_rows(self, f: Callable[..., T], whole: PyTree, *rows: PyTree, axis: str = "batch") -> T:
        """Runs `f(whole, *rows)` with each device taking only its own rows of the batch."""
        if self.mesh is None:
            return f(whole, *rows)
        own = axes.spec(self.mesh, [axis], jax.tree.leaves(rows)[0].shape)
        given = PartitionSpec(), *[own] * len(rows)
        mapped = jax.shard_map(f, mesh=self.mesh, in_specs=given, out_specs=own, check_vma=False)
        return mapped(whole, *rows)

    def bytes_per_device(self, tree: PyTree) -> int:
        """What one device holds of arrays that are placed by rows."""
        leaves = jax.tree.leaves(tree)
        if self.mesh is None:
            return sum(x.size * x.dtype.itemsize for x in leaves)
        shardings = jax.tree.leaves(axes.shardings(self.mesh, self.row_specs(tree)))
        pairs = zip(leaves, shardings, strict=True)
        return sum(math.prod(part.shard_shape(x.shape)) * x.dtype.itemsize for x, part in pairs)

    def put(self, tree: T, specs: PyTree = None) -> T:
        """Places arrays that every host holds alike: whole on each device, or by `specs`.

        A host sends only its own devices' parts. An array that is on the mesh already is not moved.
        """
        if self.mesh is None:
            return tree

        def place(x: ArrayLike, sharding: NamedSharding) -> jax.Array:
            if isinstance(x, jax.Array) and getattr(x.sharding, "mesh", None) == self.mesh:
                return x
            if sharding.is_fully_addressable:
                return jax.device_put(x, sharding)
            array = np.asarray(x, jax.dtypes.result_type(x))
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        specs = jax.tree.map(lambda _: PartitionSpec(), tree) if specs is None else specs
        return jax.tree.map(place, tree, axes.shardings(self.mesh, specs))

    def compiler_options(self, *models: PyTree) -> dict[str, Any]:
        """What to compile a program of these models with. A choice in `XLA_FLAGS` is left to stand.

        On a GPU, cuBLAS's first choice of kernel is within 2% of the best that XLA finds by timing,
        compiles sooner, and is the same in every process. But for cuBLAS, XLA would copy an int8
        matrix to widen it, and pad one with a side that is no multiple of 8, as GPT-2's head has.
        """
        matrices = [x for x in jax.tree.leaves(models) if np.ndim(x) == 2]
        suits = all(x.dtype != np.int8 and not any(n % 8 for n in x.shape) for x in matrices)
        flags = os.environ.get("XLA_FLAGS", "")
        if self.platform != "gpu" or not suits or "xla_gpu_enable_triton_gemm" in flags:
            return {}
        return {name: value for name, value in CUBLAS_UNTUNED.items() if name not in flags}


class Resident:
    """Keeps the latest of some small arrays on the devices, since each transfer takes its time."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._contents: object = None
        self._placed: PyTree = None

    def of(self, tree: T) -> T:
        """These arrays from the host, which are sent only if they differ from the last."""
        leaves, structure = jax.tree.flatten(tree)
        contents = structure, [(x.shape, x.dtype, x.tobytes()) for x in map(np.asarray, leaves)]
        if contents != self._contents:
            put = self._placement.put if self._placement.mesh else jax.device_put
            self._contents, self._placed = contents, put(tree)
        return self._placed


def device_of(arrays: PyTree) -> Device | None:
    """A device that holds the first array of a pytree. None if it is traced or only a shape."""
    first = next(iter(jax.tree.leaves(arrays)), None)
    sharding = None if isinstance(first, jax.core.Tracer) else getattr(first, "sharding", None)
    if sharding is None or isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        return None
    return min(sharding.addressable_devices or sharding.device_set, key=lambda device: device.id)


def fetch(tree: T) -> T:
    """NumPy copies of a pytree's arrays. If one lies on several hosts, all must call this."""

    def copy(x: ArrayLike) -> np.ndarray:
        local = not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
        return np.array(x if local else multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(copy, tree)
