"""What the checks share."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.scipy.stats import chi2

LEVEL = 1e-4
"""A right sampler passes a seeded test with probability 1 - LEVEL over the seeds."""

Law = Mapping[tuple[int, ...], float]


def expect(condition: Any, complaint: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(complaint)


def expect_batched(tree: Any, batch: int, name: str) -> None:
    for leaf in jax.tree.leaves(tree):
        shape = np.shape(leaf)
        expect(shape[:1] == (batch,), f"{name} has an array of {shape} for a batch of {batch}.")


def p_value(samples: Any, law: Law) -> float:
    """Pearson's test, with rare outcomes pooled. An impossible sample gives 0."""
    seen = Counter(map(tuple, np.asarray(samples).reshape(len(samples), -1).tolist()))
    if seen.keys() - law.keys():
        return 0.0
    observed = np.array([seen[outcome] for outcome in law])
    expected = np.array(list(law.values())) * len(samples) / sum(law.values())
    if (rare := expected < 10).any():
        observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    statistic = ((observed - expected) ** 2 / expected).sum()
    return float(chi2.sf(statistic, len(observed) - 1.0)) if len(observed) > 1 else 1.0
