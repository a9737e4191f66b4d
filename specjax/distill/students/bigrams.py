"""A Markov head from the counts of pairs of tokens, which cost nothing beside training."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from specjax.distill.data.shard import Sample
from specjax.distill.objective import columns_of

_PRIOR = 20
"""What follows a token is taken to be like all text until it has been seen about so often."""
_PROMPT_WEIGHT = 0.3
"""Prompts are only somewhat like the responses that the drafter is for."""
_SHARE = 0.6
"""The head starts with this share of the counts' log-odds, since the layers will give the rest."""
_POWER_STEPS = 8
"""Enough for the SVD's error to be far below the noise in the counts."""


def markov_from_counts(
    samples: Sequence[Sample], kept: np.ndarray, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """The factors A and S, with (A S^T)[x, y] near log P(y | x), but for a constant in each row.

    Both have a row for each `kept` token, and A has a last one for all the others. With a Dirichlet
    prior, log P(y | x) is log P(y) + log(1 + count / (prior P(y))), whose last term is sparse. The
    first term takes one of the ranks, and the others go to an SVD that favours common tokens.
    """
    size = len(kept)
    before, after = (
        np.asarray(columns_of(kept, np.concatenate([s.tokens[part] for s in samples]))) % (size + 1)
        for part in (np.s_[:-1], np.s_[1:])
    )
    in_prompt = np.concatenate([np.arange(1, len(s.tokens)) < s.start for s in samples])
    pairs = np.where(in_prompt, _PROMPT_WEIGHT, 1), (before, after)
    counts = sparse.csr_array(pairs, shape=(size + 1, size + 1))[:, :size].tocoo()
    seen, common = counts.sum(1) + 0.5, counts.sum(0) + 0.5
    seen, common = seen / seen.sum(), common / common.sum()
    rows, columns = seen**0.25, common**0.125
    odds = np.log1p(counts.data / (_PRIOR * common[counts.col]))
    counts.data = odds * rows[counts.row] * columns[counts.col]
    left, values, right = _largest_parts(counts.tocsr(), rank - 1)
    first, second = left * values[None] / rows[:, None], right.T / columns[:, None]
    balance = ((seen @ first**2 + 1e-6) / (common @ second**2))[None] ** 0.25
    unigram = np.log(common) - np.log(common).mean()
    factors = np.c_[first / balance, np.ones(size + 1)], np.c_[second * balance, unigram]
    predecessors, successors = (np.sqrt(_SHARE) * x for x in factors)
    return predecessors.astype(np.float32), successors.astype(np.float32)


def _largest_parts(matrix: sparse.csr_array, rank: int) -> tuple[np.ndarray, ...]:
    """A truncated SVD by subspace iteration. ARPACK's is not repeatable where the rank is lower."""
    basis = np.random.default_rng(0).standard_normal((matrix.shape[1], rank))
    for _ in range(_POWER_STEPS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    left, values, right = np.linalg.svd(matrix @ basis, full_matrices=False)
    return left, values, right @ basis.T
