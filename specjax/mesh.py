"""A mesh from a user's choice, and one table from logical axes to the axes of that mesh."""

import contextlib
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from specjax.errors import OptionError

DATA, MODEL = "data", "model"

AXES: dict[str | None, tuple[str, ...]] = {
    "batch": (DATA,),
    "heads": (MODEL,),
    "sinks": (MODEL,),
    "mlp": (MODEL,),
    "experts": (MODEL,),
    "vocab": (MODEL,),
    # Training gives each device rows of its own, and a share of the weights and Adam's moments.
    "rows": (DATA, MODEL),
    "state": (DATA, MODEL),
    None: (),
}

Axes = tuple[str | None, ...]
"""The logical names of an array's leading axes. Those that follow are not cut."""
MeshLike = Mesh | Mapping[str, int] | str | None


def make_mesh(given: MeshLike) -> Mesh | None:
    """A mesh with both axes, from a `Mesh`, a dict of sizes, or text such as "data=2,model=4"."""
    if given is None:
        return None
    sizes = _sizes(given)
    shape = sizes.get(DATA, 1), sizes.get(MODEL, 1)
    if isinstance(given, Mesh):
        order = np.argsort([name == MODEL for name in given.axis_names])
        return Mesh(given.devices.transpose(order).reshape(shape), (DATA, MODEL))
    devices, size = jax.devices(), math.prod(shape)
    if size > len(devices) or (size < len(devices) and jax.process_count() > 1):
        raise OptionError(
            f"The mesh {given} has {size} devices, but JAX has {len(devices)}. On several hosts it "
            "must use all. To simulate devices on a CPU, set JAX_NUM_CPU_DEVICES."
        )
    if size < len(devices):
        return Mesh(np.reshape(devices[:size], shape), (DATA, MODEL))
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, (DATA, MODEL))


def _sizes(given: Mesh | Mapping[str, int] | str) -> dict[str, int]:
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        if isinstance(given, str):
            parts = (part.split("=") for part in given.split(","))
            pairs = [(name.strip(), int(size)) for name, size in parts]
        else:
            pairs = list((given.shape if isinstance(given, Mesh) else given).items())
        valid = all(n in (DATA, MODEL) and type(size) is int and size > 0 for n, size in pairs)
        if pairs and valid and len(sizes := dict(pairs)) == len(pairs):
            return sizes
    raise OptionError(
        f'A mesh has a size for the axes "data" and "model", as in data=2,model=4, not {given!r}.'
    )


def ways(mesh: Mesh | None, axis: str | None) -> int:
    """Into how many parts a logical axis is cut."""
    return 1 if mesh is None else math.prod(mesh.shape[name] for name in AXES[axis])


def spec(mesh: Mesh, axes: Sequence[str | None], shape: Sequence[int]) -> PartitionSpec:
    """How to cut an array. An axis that does not divide, such as a batch of one, stays whole."""
    cuts = zip(axes, shape, strict=False)
    return PartitionSpec(*(AXES[a] or None if n % ways(mesh, a) == 0 else None for a, n in cuts))


def row_specs(mesh: Mesh, tree: PyTree) -> PyTree:
    """The specs of arrays that lead with the batch. A cache names its own `logical_axes`."""

    def specs(node: PyTree) -> PyTree:
        axes = getattr(node, "logical_axes", ["batch"])
        return jax.tree.map(lambda x: spec(mesh, axes, x.shape), node)

    return jax.tree.map(specs, tree, is_leaf=lambda node: hasattr(node, "logical_axes"))


def state_specs(mesh: Mesh, tree: PyTree) -> PyTree:
    """The specs of a trainer's state, where each array is cut along its first axis that divides."""

    def specs(x: jax.Array) -> PartitionSpec:
        first = next((i for i, n in enumerate(x.shape) if n % ways(mesh, "state") == 0), 0)
        return spec(mesh, [*[None] * first, "state"], x.shape)

    return jax.tree.map(specs, tree)


def shardings(mesh: Mesh, specs: PyTree) -> PyTree:
    return jax.tree.map(lambda one: NamedSharding(mesh, one), specs)
