"""Grows a best-first tree a level at a time, as EAGLE-2 does (Li et al., arXiv 2406.16858).

Each step expands the likeliest nodes of the deepest level, and keeps the likeliest of all nodes so
far. The target's own draws play no part, so the tree's shape bears on speed alone.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from specjax.draft.protocol import Context, Drafter, check_shapes, tree_proposer
from specjax.draft.steps import from_the_end, take_steps
from specjax.draft.tree import SURE, Tree, largest
from specjax.ops import Block
from specjax.ops.caches import read_rows

Carry = TypeVar("Carry")

_CHILDREN = 8
"""The most that a node has. A token of a later rank is seldom likely enough to enter a tree."""
_NARROWEST_BEAM, _NODES_PER_BEAM = 4, 4
"""A step expands a quarter of the tree's size, and at least 4 nodes. The rest of a level are so
unlikely that their children would seldom enter."""


class TreeContext(NamedTuple):
    """What a drafter is told at the start of a round that checks a tree."""

    chain: Context
    """Its `num_draft` and `limits` bound the depth."""
    size: int
    chances: Callable[[Array, Array, Array], Float[Array, "batch n vocab"]]
    """`chances(logits, paths, depth)` guesses how likely the target is to take each token after
    some nodes of one depth, under the row's options and constraint."""


class Level(NamedTuple):
    """The nodes that a step expands, all of one depth."""

    tree: Tree
    newest: Int[Array, " batch"]
    depth: Int[Array, ""]
    nodes: Int[Array, "batch beam"]
    live: Bool[Array, "batch beam"]
    inherited: PyTree
    """For each node of the tree, what the drafter gave to its parent's children."""

    def block(self, at: Int[Array, " batch"]) -> Block:
        """These nodes and their ancestors. Those are read again, since nodes change places."""
        read = (read_rows(self.tree.ancestors, self.nodes) & self.live[..., None]).any(1)
        return self.tree.block(self.newest, at, read)

    def own(self, values: Array) -> Array:
        """Of a value for each node of the tree, those of this level's."""
        return read_rows(values, self.nodes)


class Expansion(NamedTuple):
    logits: Float[Array, "batch beam vocab"]
    carry: PyTree
    for_children: PyTree = ()


Expand = Callable[[Carry, Level], Expansion]


def propose_tree(drafter: Drafter, state: PyTree, context: TreeContext) -> tuple[Tree, PyTree]:
    """Any drafter's tree."""
    own = tree_proposer(drafter)
    return own(state, context) if own else around_a_chain(drafter, state, context)


def grow(
    context: TreeContext,
    expand: Expand[Carry],
    carry: Carry,
    inherited: PyTree = (),
    first: Expand[Carry] | None = None,
) -> tuple[Tree, Carry]:
    """`first` takes the place of `expand` for the root, which has `inherited` as its own."""
    chain, size = context.chain, context.size
    beam = min(size, max(_NARROWEST_BEAM, size // _NODES_PER_BEAM))

    def step(expand: Expand[Carry], level: Level, carry: Carry) -> tuple[Level, Carry]:
        logits, carry, given = expand(carry, level)
        parents = level.tree.take(level.nodes).keeping(level.live)
        children = _children(parents, context.chances(logits, parents.paths, level.depth), size)
        tree, order = level.tree.joined(children).best(size)

        def inherit(old: Array, new: Array) -> Array:
            new = new.repeat(children.depths.shape[1] // new.shape[1], 1)
            return read_rows(jnp.concatenate([old, new], 1), order)

        inherited = jax.tree.map(inherit, level.inherited, given)
        return _level(chain, tree, level.depth + 1, beam, inherited), carry

    root = Tree.root(len(chain.lengths), chain.num_draft)
    loop = step(first or expand, _level(chain, root, jnp.int32(0), 1, inherited), carry)
    steps = chain.num_draft - 1
    level, carry = take_steps(chain, steps, lambda x: x[0].live, lambda x: step(expand, *x), loop)
    return level.tree, carry


def around_a_chain(drafter: Drafter, state: PyTree, context: TreeContext) -> tuple[Tree, PyTree]:
    """For a drafter that cannot branch: its likeliest chain, with each slot's runners-up."""

    def likeliest(logits: Array, drafts: Array, slot: Array) -> tuple[Array, Array]:
        chances = context.chances(logits[:, None], drafts[:, None], slot)[:, 0]
        return chances.argmax(-1).astype(jnp.int32), chances

    chain = context.chain._replace(sample=likeliest)
    proposal, state = drafter.propose(state, chain)
    check_shapes(proposal, chain)
    tokens = proposal.tokens.astype(jnp.int32).clip(0, chain.vocab_size - 1)
    own = jnp.take_along_axis(proposal.probs, tokens[..., None], -1)[..., 0]
    root = Tree.root(*tokens.shape)
    spine = root.joined(Tree.along(tokens[:, None], _as_chance(own)[:, None]))
    spine = jax.tree.map(lambda x: x[:, :-1], spine)
    parents = spine.keeping(spine.depths < jnp.minimum(proposal.counts, chain.limits)[:, None])
    tree, _ = root.joined(_children(parents, proposal.probs, context.size)).best(context.size)
    return tree, state


def _level(context: Context, tree: Tree, depth: Array, beam: int, inherited: PyTree) -> Level:
    wanted = (tree.depths == depth) & (depth < context.limits)[:, None]
    chances = tree.keeping(wanted).chances
    nodes = largest(chances, beam)
    live = read_rows(chances, nodes) > 0
    return Level(tree, from_the_end(context, 1), depth, nodes, live, inherited)


def _children(parents: Tree, chances: Float[Array, "batch n vocab"], size: int) -> Tree:
    """The likeliest children of each parent in turn."""
    batch, _, vocab = chances.shape
    count = min(_CHILDREN, size, vocab)
    top, tokens = lax.top_k(chances.reshape(-1, vocab).astype(jnp.float32), count)
    paths, depths, before = jax.tree.map(lambda x: x.repeat(count, 1), parents)
    is_next = jnp.arange(paths.shape[-1])[None, None] == depths[..., None]
    paths = jnp.where(is_next, tokens.reshape(batch, -1, 1).clip(0, vocab - 1), paths)
    return Tree(paths, depths + 1, before * _as_chance(top).reshape(batch, -1))


def _as_chance(values: Array) -> Array:
    """A NaN of the drafter's becomes no chance."""
    return SURE * jnp.nan_to_num(values).clip(0, 1).astype(jnp.float32)
