"""The stages of a round that checks a tree. They end in a path, which is committed as a chain."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specjax.decode.drafting import Path, context_of
from specjax.decode.inputs import RoundInputs
from specjax.decode.scoring import Judgement, Scores, newest_tokens, where_valid
from specjax.decode.state import State, constraint_of
from specjax.draft import Proposal
from specjax.draft.growth import TreeContext, propose_tree
from specjax.draft.protocol import layers_of
from specjax.draft.tree import SURE, Tree
from specjax.models.model import Output
from specjax.ops import PADDING, Block
from specjax.ops.caches import read_rows
from specjax.sampling import Keys, distribution
from specjax.sampling.adjust import adjust_after
from specjax.verify.tree import chances_of, ranking_temperature, sample_then_match


@jax.named_scope("draft")
def draft_tree(inputs: RoundInputs, state: State) -> tuple[Tree, State]:
    """Asks the drafter for a tree. Each node takes a place in the cache, so it may be cut short."""
    options, size = inputs.options, inputs.options.tree
    chain = context_of(inputs, state)._replace(worth=lambda confidence, slot, able: able)
    ranking = replace(options, temperature=ranking_temperature(options.temperature))

    def chances(logits: Array, paths: Array, depth: Array) -> Array:
        logits = jax.vmap(chain.allowed, (1, 1, None), 1)(logits, paths, depth)
        depths = jnp.full(paths.shape[:2], depth)
        probs = distribution(adjust_after(logits, options, state.history, paths, depths), ranking)
        keys = Keys(state.keys, state.lengths)
        return chances_of(probs, options.temperature, inputs.verifier, keys, depth)

    assert inputs.drafter is not None
    tree, draft_state = propose_tree(inputs.drafter, state.draft, TreeContext(chain, size, chances))
    if state.grammar is not None:
        tree = tree.merged(_forced(inputs, state, chain.limits), size)
    fits = state.lengths[:, None] + jnp.arange(size + 1)[None] <= state.tokens.shape[1]
    return tree.keeping(fits).connected(), state._replace(draft=draft_state)


def _forced(inputs: RoundInputs, state: State, limits: Array) -> Tree:
    """The tokens that the constraint leaves no choice of, which lookup would not know."""
    shape = len(limits), inputs.options.num_draft
    none = Proposal(jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, 1)), jnp.zeros_like(limits))
    forced, _ = constraint_of(state).edit(none, limits)
    chances = jnp.where(jnp.arange(shape[1])[None] < forced.counts[:, None], jnp.float32(SURE), 0)
    return Tree.along(forced.tokens[:, None], chances[:, None])


@jax.named_scope("score")
def score_tree(inputs: RoundInputs, tree: Tree, state: State) -> Scores:
    """The target reads the whole tree in one pass, in which each node sees its own path."""
    block = tree.block(newest_tokens(state), state.lengths - 1, ~state.done[:, None])
    return Scores(block, inputs.target.read_block(block, state.cache, layers_of(inputs.drafter)))


@jax.named_scope("verify")
def verify_tree(
    inputs: RoundInputs, tree: Tree, scores: Scores, state: State
) -> tuple[Path, Scores, Judgement]:
    """Walks the tree by the target's draws, and keeps only what lies along that path."""
    options, (block, output), k = inputs.options, scores, inputs.options.num_draft
    logits = constraint_of(state).mask_nodes(output.logits, tree.paths, tree.depths)
    logits = adjust_after(logits, options, state.history, tree.paths, tree.depths)
    logits, valid = where_valid(logits, block)
    probs, draw = distribution(logits, options), jax.vmap(inputs.verifier.draw, (None, 0, 0))
    draws = jax.vmap(draw)(Keys(state.keys, state.lengths), tree.depths, probs)
    walk = jax.vmap(partial(sample_then_match, num_draft=k))(draws, block.tokens, tree.ancestors)

    def along(values: Array) -> Array:
        return read_rows(values, walk.nodes)

    reached = jnp.arange(k + 1)[None] <= walk.verdict.num_accepted[:, None]
    positions = jnp.where(reached, along(block.positions), PADDING)
    kept = Block(along(block.tokens), positions, along(block.cache_indices))
    output = Output(along(output.logits), tuple(map(along, output.hidden)), output.cache)
    drafted = (block.positions[:, 1:] < PADDING).sum(-1, dtype=jnp.int32)
    judged = jnp.minimum(walk.judged, drafted)
    path = Path(kept.tokens[:, 1:], judged, drafted - judged, (options.tree, k))
    overlaps = reached[:, 1:].astype(jnp.float32)
    judgement = Judgement(along(probs), overlaps, walk.verdict, along(valid) & reached, None)
    return path, Scores(kept, output), judgement
