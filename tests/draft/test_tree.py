"""The trees that each drafter proposes."""

import heapq
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Options, draft, verify
from specjax.decode.inputs import RoundInputs
from specjax.decode.trees import draft_tree
from specjax.draft.growth import TreeContext, propose_tree
from specjax.draft.tree import SURE, Tree
from specjax.testing.table import Table, toy_model

real = pytest.mark.real
TABLE = Table(2 * toy_model(0, vocab_size=6).logits)


def as_dict(tree, row=0):
    paths, depths, chances = (np.asarray(x[row]) for x in tree)
    nodes = zip(paths.tolist(), depths, chances, strict=True)
    return {tuple(path[:depth]): chance for path, depth, chance in nodes if chance and depth}


@jax.jit
def tree_after(target, drafter, options, tokens):
    lengths = jnp.array([tokens.shape[1]])
    state = specjax.init(jax.random.key(0), target, drafter, tokens, lengths, options, capacity=64)
    inputs = RoundInputs.checked(target, drafter, verify.verifier("block"), options, state)
    return draft_tree(inputs, state)[0]


def nodes_after(target, choice, prompt, **options):
    given = draft.drafter(choice, target), Options(temperature=1.0, **options), jnp.array([prompt])
    return as_dict(tree_after(target, *given))


def by_a_heap(prompt, size, depth):
    waiting, found = [(-1.0, ())], {}
    while len(found) <= size:
        chance, path = heapq.heappop(waiting)
        found[path] = -chance
        logits = np.asarray(TABLE.logits)[(*prompt, *path)[-2:]]
        for token, q in (
            enumerate(np.exp(logits) / np.exp(logits).sum()) if path[depth - 1 :] == () else ()
        ):
            heapq.heappush(waiting, (chance * q * SURE, (*path, token)))
    return {path: chance for path, chance in found.items() if path}


@pytest.mark.parametrize("prompt", [[0, 1], [3, 3], [5, 2], [4, 0]])
def test_a_draft_model_gives_the_tree_that_a_heap_would(prompt):
    found = nodes_after(TABLE, TABLE, prompt, tree=9, num_draft=4)
    assert found == pytest.approx(by_a_heap(prompt, 9, 4), rel=1e-4)


def test_lookup_offers_each_continuation_and_prefers_the_longer_match():
    found = nodes_after(
        TABLE, "lookup", [0, 1, 2, 3, 3, 5, 1, 2, 4, 4, 0, 1, 2], tree=4, num_draft=2
    )
    assert found.keys() == {(3,), (3, 3), (4,), (4, 4)}
    assert found[3,] > found[4,]


def test_merged_trees_hold_each_path_once_and_favour_those_that_agree():
    def chains(*paths):
        return Tree.along(jnp.array([paths]), jnp.full((1, len(paths), 2), 0.5))

    both = Tree.root(1, 2).joined(chains([1, 2])).merged(chains([1, 3], [4, 5]), 4)
    assert as_dict(both) == pytest.approx({(1,): 0.75, (4,): 0.5, (1, 2): 0.25, (1, 3): 0.25})


def test_a_node_with_no_parent_is_dropped():
    tree = Tree.root(1, 2).joined(Tree.along(jnp.array([[[1, 2]]]), jnp.full((1, 1, 2), 0.5)))
    assert as_dict(tree.keeping(tree.depths != 1).connected()) == {}


@jax.jit
def chances_along(target, drafter, tokens, paths):
    """The drafter's tree, and the chance that its own `propose` gives each of some paths."""
    options, lengths = Options(), jnp.array([tokens.shape[1]])
    state = specjax.init(jax.random.key(0), target, drafter, tokens, lengths, options, capacity=64)
    context = draft.Context(state.tokens, lengths, jnp.array([3]), 3, target.vocab_size, None)

    def along(path):
        forced = context._replace(
            sample=lambda x, _, slot: (path[slot][None], jax.nn.softmax(3 * x))
        )
        probs = drafter.propose(state.draft, forced)[0].probs[0]
        return jnp.cumprod(SURE * probs[jnp.arange(3), path])

    growing = TreeContext(context, 10, lambda logits, *_: jax.nn.softmax(3 * logits))
    return propose_tree(drafter, state.draft, growing)[0], jax.lax.map(along, paths)


@pytest.mark.parametrize(
    "name",
    ["head", "dspark"]
    + [pytest.param(name, marks=real) for name in ("near", "dflash", "dflash2", "mtp", "trimmed")],
)
def test_each_node_has_the_chance_of_its_own_path(tiny, name):
    """So each child is conditioned on its parent, as it would be in a chain."""
    target = tiny("hybrid" if name == "mtp" else "llama")
    if name == "trimmed":
        near = tiny("near", "jax")
        kept = specjax.models.model.Shortlist(jnp.arange(99), near.tensors()["head.weight"][:99])
    choice = (
        replace(near, shortlist=kept)
        if name == "trimmed"
        else name
        if name == "mtp"
        else tiny(name)
    )
    given = target, draft.drafter(choice, target), jnp.array([list(b"Once upon a time")])
    tree, _ = chances_along(*given, jnp.zeros((11, 3), jnp.int32))
    _, expected = chances_along(*given, tree.paths[0])
    depths = np.asarray(tree.depths[0, 1:])
    assert 1 < depths.max() < len(depths)
    np.testing.assert_allclose(
        tree.chances[0, 1:], expected[np.arange(1, 11), depths - 1], rtol=1e-3
    )
