"""Traversal verification (Weng et al., arXiv 2505.12398), on the host, to compare with.

It needs children that were drawn from q without replacement, so it cannot take a best-first tree.
Its tree has one fixed shape, the best for set rates of acceptance by rank, as in Sequoia (Chen et
al., arXiv 2402.12374).
"""

import heapq
from collections.abc import Callable, Sequence

import jax
import numpy as np

from specjax.ops import PADDING, Block

Choose = Callable[[np.ndarray], int]
"""Draws an index by its weight. All chance goes through it, so a test can enumerate the law."""

_BY_RANK = 0.7, 0.12, 0.05, 0.03
"""How often a node's first, second, third and fourth child is taken to be accepted."""
_CHUNK, _CAPACITY = 128, 4096


def best_shape(size: int, depth: int) -> list[int]:
    """Each node's parent. The root is node 0, and has none."""
    parents, waiting = [-1], [(-rate, 0, 1) for rate in _BY_RANK]
    while len(parents) <= size:
        chance, parent, level = heapq.heappop(waiting)
        for rate in _BY_RANK if level < depth else ():
            heapq.heappush(waiting, (chance * rate, len(parents), level + 1))
        parents.append(parent)
    return parents


def draw_children(q: np.ndarray, count: int, choose: Choose) -> list[int]:
    q, children = q.copy(), []
    for _ in range(count):
        children.append(choose(q))
        q[children[-1]] = 0
    return children


def traverse(
    parents: Sequence[int], tokens: Sequence[int], q: np.ndarray, p: np.ndarray, choose: Choose
) -> tuple[list[int], int]:
    """The accepted nodes from the root on, and the token after them."""

    def visit(node: int, weight: float) -> tuple[list[int], int] | None:
        own_q, own_p = q[node].copy(), p[node]
        for child in (i for i, parent in enumerate(parents) if parent == node):
            token, own_q = tokens[child], own_q / own_q.sum()
            if found := visit(child, min(1, weight * own_p[token] / own_q[token])):
                return [node, *found[0]], found[1]
            residual = np.maximum(weight * own_p - own_q, 0)
            if not (mass := residual.sum()):
                return None
            own_p, weight, own_q[token] = residual / mass, mass / (mass + (1 - weight)), 0
        return ([node], choose(own_p)) if choose(np.array([1 - weight, weight])) else None

    return visit(0, 1.0) or ([0], choose(p[0]))  # the root fails only by rounding


def decode(target, draft, prompt: list[int], parents: list[int], budget: int, seed: int):
    """Samples at temperature 1, and returns the tokens and the number of rounds."""
    random, models, index = np.random.default_rng(seed), (target, draft), np.arange(len(parents))
    mask = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents[1:], 1):
        mask[node] |= mask[parent]
    depths, text, rounds = mask.sum(-1) - 1, list(prompt), 0
    caches = [_prefill(model, prompt[:-1]) for model in models]

    def choose(weights: np.ndarray) -> int:
        return int(random.choice(len(weights), p=weights / weights.sum()))

    def read(which: int, depth: int) -> np.ndarray:
        positions = np.where(depths <= depth, root + depths, PADDING)
        block = jax.tree.map(lambda x: x[None], Block(tokens, positions, root + index, mask))
        probs, caches[which] = _read(models[which], block, caches[which])
        probs = np.asarray(probs[0], np.float64)
        return probs / probs.sum(-1, keepdims=True)

    while len(text) - len(prompt) < budget and text[-1] not in target.stop_tokens:
        root, tokens = len(text) - 1, np.full(len(parents), text[-1])
        for depth in range(depths.max() + 1):
            q = read(1, depth)
            for node in index[depths == depth]:
                children = index[np.equal(parents, node)]
                tokens[children] = draw_children(q[node], len(children), choose)
        path, last = traverse(parents, tokens, q, read(0, depths.max()), choose)
        positions = np.where(np.isin(index, path), root + depths, PADDING)
        kept = Block(tokens[None], positions[None], root + index[None])
        caches[:] = [_commit(m, cache, kept) for m, cache in zip(models, caches, strict=True)]
        for token in [*tokens[path[1:]].tolist(), last][: budget - len(text) + len(prompt)]:
            text += [token] * (text[-1] not in target.stop_tokens)
        rounds += 1
    return text[len(prompt) :], rounds


def _prefill(model, tokens: list[int]):
    cache = model.init_cache(1, min(_CAPACITY, model.context_length))
    for start in range(0, len(tokens), _CHUNK):
        at = start + np.arange(_CHUNK)[None]
        block = Block(np.take(tokens, at, mode="clip"), np.where(at < len(tokens), at, PADDING))
        cache = _store(model, block, cache)
    return cache


@jax.jit(donate_argnums=2)
def _read(model, block, cache):
    output = model.read_block(block, cache)
    return jax.nn.softmax(output.logits), output.cache


@jax.jit(donate_argnums=2)
def _store(model, block, cache):
    return model.read_block(block, cache).cache


@jax.jit(donate_argnums=1)
def _commit(model, cache, kept):
    return model.commit_block(cache, kept)
