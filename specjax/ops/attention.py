"""Chooses the format of a layer's cache, which in turn decides how attention runs."""

import jax
from jax import lax
from jaxtyping import Array, PyTree

from specjax.ops.caches import CacheShape, KeyValues, LayerCache, OneRow, Pieces, copy_whole_row
from specjax.ops.cudnn import CudnnCache
from specjax.ops.paged import Pages
from specjax.ops.panels import Panels


def empty_cache(shape: CacheShape, kernel: str, platform: str = "cpu") -> LayerCache:
    """An empty cache for a `kernel`, which is "jax", "cudnn", "pallas" or an instruction set.

    A model that has been moved off its GPU leaves cuDNN behind.
    """
    if kernel == "pallas":
        return Pages.empty(shape)
    if kernel not in ("jax", "cudnn"):
        return Panels.empty(shape, kernel)
    if platform == "gpu":
        return (CudnnCache if kernel == "cudnn" else Pieces).empty(shape)
    # XLA's CPU backend would widen a whole 16-bit cache for each write, and narrow it again.
    return KeyValues.empty(shape._replace(dtype="float32") if platform == "cpu" else shape)


def reads_only_live(tree: PyTree) -> bool:
    """Whether a pytree has caches, and none of them is slowed by room that is not in use."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, LayerCache))
    return {node.reads_only_live for node in nodes if isinstance(node, LayerCache)} == {True}


def copy_row(tree: PyTree, source: Array, row: Array, length: Array) -> PyTree:
    """Copies one row of a batch's arrays to another. Of a cache, `length` positions will do."""

    def copy(node: PyTree) -> PyTree:
        if isinstance(node, LayerCache):
            return node.copy_row(source, row, length)
        return copy_whole_row(node, source, row)

    return jax.tree.map(copy, tree, is_leaf=lambda node: isinstance(node, LayerCache))


def lend_row(whole: PyTree, empty: PyTree, row: Array) -> PyTree:
    """The state of one `empty` row, with views of a batch's caches where their format has any."""

    def choose(whole: PyTree, empty: PyTree) -> PyTree:
        view = whole.row_view(row) if isinstance(whole, LayerCache) else None
        return view or empty

    return jax.tree.map(choose, whole, empty, is_leaf=lambda node: isinstance(node, LayerCache))


def return_row(whole: PyTree, one: PyTree, row: Array) -> PyTree:
    """The batch's state with one row replaced, which `lend_row` may have lent."""

    def put(one: PyTree, whole: PyTree) -> PyTree:
        if isinstance(one, OneRow):
            return one.whole
        return lax.dynamic_update_slice_in_dim(whole, one, row, 0)

    return jax.tree.map(put, one, whole, is_leaf=lambda node: isinstance(node, OneRow))
