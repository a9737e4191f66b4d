"""Each rule for trees against the target's law, by exact enumeration over three tokens."""

import functools
import itertools
import runpy
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest

from specjax.verify.tree import sample_then_match

traversal = runpy.run_path(str(Path(__file__).parents[2] / "scripts/traversal.py"))

PARENTS, LENGTH = [-1, 0, 0, 1, 1, 2, 2], 3
ANCESTORS = np.eye(7, dtype=bool)
for node, parent in enumerate(PARENTS[1:], 1):
    ANCESTORS[node] |= ANCESTORS[parent]


@functools.cache
def law_after(model, *text):
    return np.random.default_rng([model, len(text), *text]).dirichlet([2, 2, 2])


p_after, q_after = (functools.partial(law_after, model) for model in (0, 1))


def path_to(node, tokens):
    return tuple(int(tokens[i]) for i in np.flatnonzero(ANCESTORS[node])[1:])


def distance(rounds):
    """From the target's law, once the target alone has completed each round's tokens."""

    def chance(text, start):
        return np.prod([p_after(*text[:i])[text[i]] for i in range(start, LENGTH)])

    found = Counter()
    for tokens, weight in rounds.items():
        for rest in itertools.product(range(3), repeat=LENGTH - len(tokens)):
            found[tokens + rest] += weight * chance(tokens + rest, len(tokens))
    return sum(abs(found[x] - chance(x, 0)) for x in itertools.product(range(3), repeat=LENGTH))


def likeliest_tree():
    tokens = [0]
    for node in range(3):
        tokens += np.argsort(-q_after(*path_to(node, tokens)))[:2].tolist()
    return np.array(tokens)


@pytest.mark.parametrize("redraws", [False, True])
def test_sample_then_match_is_exact_unless_a_miss_is_drawn_again(redraws):
    tokens, draws = likeliest_tree(), np.array([*itertools.product(range(3), repeat=7)])
    p = np.array([p_after(*path_to(node, tokens)) for node in range(7)])
    given = jax.numpy.asarray(tokens), jax.numpy.asarray(ANCESTORS), 2
    walks = jax.jit(jax.vmap(lambda row: sample_then_match(row, *given)))(draws)
    nodes, (accepted, last), _ = jax.tree.map(np.asarray, walks)
    rounds = Counter()
    for row, weight in enumerate(p[np.arange(7), draws].prod(-1)):
        path = path_to(nodes[row, accepted[row]], tokens)
        for token, share in enumerate(p_after(*path)) if redraws else [(last[row], 1)]:
            rounds[*path, token] += weight * share
    assert distance(rounds) > 0.1 if redraws else distance(rounds) < 1e-12


def enumerated(run):
    """The law of `run(choose)`, from running it once for every sequence of choices."""
    law, waiting = Counter(), [()]
    while waiting:
        given, made, chances = waiting.pop(), [], []

        def choose(weights, given=given, made=made, chances=chances):
            possible = np.flatnonzero(weights > 0).tolist()
            if len(made) >= len(given):
                waiting.extend((*made, other) for other in possible[1:])
            made.append(given[len(made)] if len(made) < len(given) else possible[0])
            chances.append(weights[made[-1]] / weights.sum())
            return made[-1]

        tokens = run(choose)
        law[tokens] += np.prod(chances)
    return law


@pytest.mark.parametrize("fault", [None, "takes the likeliest as draws", "prunes by probability"])
def test_traversal_is_exact_only_on_children_as_they_were_drawn(fault):
    def one_round(choose):
        tokens, parents = [0], list(PARENTS)
        for node in range(3):
            q = q_after(*path_to(node, tokens))
            tokens += traversal["draw_children"](q, 2, choose)
            if fault == "prunes by probability" and q[tokens[-1]] < 0.3:
                parents[len(tokens) - 1] = None
        tokens = likeliest_tree() if fault == "takes the likeliest as draws" else tokens
        q, p = ([f(*path_to(node, tokens)) for node in range(7)] for f in (q_after, p_after))
        path, last = traversal["traverse"](parents, tokens, q, p, choose)
        return (*path_to(path[-1], tokens), last)

    found = distance(enumerated(one_round))
    assert found > 0.01 if fault else found < 1e-12
