"""What can be done with all the layers' states in a pytree, whatever their formats."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from specjax.ops.block import Positions
from specjax.ops.caches import LayerState, OneRow, copy_whole_row


def _is_state(node: object) -> bool:
    return isinstance(node, LayerState)


def states_in(tree: PyTree) -> list[LayerState]:
    return list(filter(_is_state, jax.tree.leaves(tree, _is_state)))


def commit(tree: PyTree, kept: Positions) -> PyTree:
    """Tells each state which tokens of the last passes stay."""
    return jax.tree.map(lambda x: x.commit(kept) if _is_state(x) else x, tree, is_leaf=_is_state)


def move(tree: PyTree, sources: Positions, targets: Positions) -> PyTree:
    """Moves entries of every layer's cache, as `LayerState.move` does."""
    return jax.tree.map(lambda state: state.move(sources, targets), tree, is_leaf=_is_state)


def restarted(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.restarted() if _is_state(x) else x, tree, is_leaf=_is_state)


def earliest(tree: PyTree) -> Int[Array, " batch"] | None:
    """The shortest length, other than 0, that each row can go back to. None stands for any."""
    limits = [limit for node in states_in(tree) if (limit := node.earliest) is not None]
    return functools.reduce(jnp.maximum, limits) if limits else None


def reads_only_live(tree: PyTree) -> bool:
    """Whether a pytree has caches, and none of them is slowed by room that is not in use."""
    return {node.reads_only_live for node in states_in(tree)} == {True}


def copy_row(tree: PyTree, source: Array, row: Array, length: Array) -> PyTree:
    """Copies one row of a batch's arrays to another. Of a cache, `length` positions will do."""

    def copy(node: PyTree) -> PyTree:
        if isinstance(node, LayerState):
            return node.copy_row(source, row, length)
        return copy_whole_row(node, source, row)

    return jax.tree.map(copy, tree, is_leaf=_is_state)


def lend_row(whole: PyTree, empty: PyTree, row: Array) -> PyTree:
    """The state of one `empty` row, with views of a batch's caches where their format has any."""

    def choose(whole: PyTree, empty: PyTree) -> PyTree:
        view = whole.row_view(row) if isinstance(whole, LayerState) else None
        return view or empty

    return jax.tree.map(choose, whole, empty, is_leaf=_is_state)


def return_row(whole: PyTree, one: PyTree, row: Array) -> PyTree:
    """The batch's state with one row replaced, which `lend_row` may have lent."""

    def put(one: PyTree, whole: PyTree) -> PyTree:
        if isinstance(one, OneRow):
            return one.whole
        return lax.dynamic_update_slice_in_dim(whole, one, row, 0)

    return jax.tree.map(put, one, whole, is_leaf=lambda node: isinstance(node, OneRow))
