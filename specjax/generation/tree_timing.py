"""Times a whole round that checks a tree of each shape."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jaxtyping import Float

from specjax.decode import State
from specjax.decode.round import verify_and_commit_tree
from specjax.decode.trees import draft_tree
from specjax.draft import Drafter
from specjax.draft.tree import Tree
from specjax.generation.timing import REPEATS, greedy_inputs, rising, running_at, state_to_time
from specjax.models import Target
from specjax.policies.protocol import TreeShape
from specjax.programs import own_copy


def measure_trees(
    target: Target,
    drafter: Drafter,
    batch: int,
    contexts: Float[np.ndarray, " 2"],
    shapes: tuple[TreeShape, ...],
) -> Float[np.ndarray, "shapes 2"]:
    """The seconds of a greedy round with each shape, at each of the contexts."""
    capacity = min(int(contexts[-1]) + max(shapes)[0] + 1, target.context_length)
    state = state_to_time(target, drafter, batch, capacity)
    options = target.placement.compiler_options(target, drafter)
    jitted = jax.jit(own_copy(_full_round), static_argnums=2, donate_argnames="state")
    with ThreadPoolExecutor(len(shapes)) as aside:
        lowered = (jitted.lower(target, drafter, shape, state) for shape in shapes)
        rounds = list(aside.map(lambda each: each.compile(options), lowered))

    def timed(one_round: Compiled, context: int) -> float:
        nonlocal state
        state = running_at(target, state, context)
        start = perf_counter()
        state = jax.block_until_ready(one_round(target, drafter, state))
        return perf_counter() - start

    # A context's turns come together, so that a drafter reads it only in the first.
    turns = [[[timed(r, int(c)) for r in rounds] for _ in range(REPEATS)] for c in contexts]
    return np.stack([rising(seconds) for seconds in np.min(turns, 1).T])


def _full_round(target: Target, drafter: Drafter, shape: TreeShape, state: State) -> State:
    """A round in which the drafter goes to the full depth, and the target reads every node.

    After random text a drafter is unsure, and would stop early. A `min_p` of 1 makes it sure.
    """
    size, depth = shape
    inputs = greedy_inputs(target, drafter, depth, state).with_num_draft(depth, tree=size)
    sure = replace(inputs.options, min_p=jnp.ones_like(inputs.options.min_p))
    tree, drafted = draft_tree(inputs._replace(options=sure), state)
    nodes = jnp.broadcast_to(jnp.arange(size + 1, dtype=jnp.int32), tree.depths.shape)
    paths = (tree.paths.max((1, 2))[:, None] + nodes)[..., None] % target.vocab_size
    full = Tree(jnp.broadcast_to(paths, tree.paths.shape), nodes.clip(max=1), jnp.ones(nodes.shape))
    return verify_and_commit_tree(inputs, full, drafted)[0]._replace(tokens=state.tokens)
