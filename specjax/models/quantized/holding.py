"""Puts a matrix that was published quantised where its model is held, and changes no value."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from specjax import ops
from specjax.errors import ModelError
from specjax.models.config import Config
from specjax.models.quantized.tensors import CodedTensor
from specjax.models.sharding import Layout
from specjax.ops.formats.coded import Coded
from specjax.ops.packed import Arena
from specjax.ops.reordered import Reordered


def hold(
    name: str,
    parts: Sequence[CodedTensor],
    config: Config,
    backend: str,
    layout: Layout | None,
    arena: Arena,
) -> ops.Weight:
    """One of the decoder's matrices, from those that are stacked to make it."""
    blocks, orders = zip(*(part.read() for part in parts), strict=True)
    if (order := orders[0]) is not None or any(other is not None for other in orders):
        is_one_order = all(np.array_equal(order, other) for other in orders)
        if layout or "experts" in name or not is_one_order:
            raise ModelError(
                f"{name} has its inputs in the order of desc_act or actorder. specjax reads that "
                "only off a mesh, without experts, and where stacked matrices share one order."
            )
    if layout:
        shares = layout.shards if layout.axes(name)[1] else 1
        return _sharded(name, Coded.stacked(blocks, shares), config, layout)
    whole = Coded.stacked(blocks)
    held = jax.device_put(whole) if backend == "jax" else whole.for_kernels(backend, arena)
    return held if order is None else Reordered(held, jax.device_put(order))


def _sharded(name: str, whole: Coded, config: Config, layout: Layout) -> Coded:
    if layout.axes(name)[1] and whole.codes.shape[1] % layout.shards:
        raise ModelError(
            f"{name} has two codes in a byte, so {layout.shards} devices cannot split it."
        )
    order = layout.order(config, name, whole.shape[0])
    whole = jax.tree.map(lambda x: x[order], whole)
    places = jax.tree.map(functools.partial(NamedSharding, layout.mesh), layout.specs(name, whole))
    return jax.tree.map(
        lambda x, place: jax.make_array_from_callback(x.shape, place, x.__getitem__), whole, places
    )
