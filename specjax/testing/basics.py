"""Assertions and a goodness-of-fit test that the checks share."""

from collections import Counter
from collections.abc import Mapping

import jax
import numpy as np
from jax.scipy.stats import chi2
from jaxtyping import PyTree

LEVEL = 1e-4
"""The significance level: a correct sampler fails one test for this share of seeds."""

Law = Mapping[tuple[int, ...], float]
"""The probability of each sequence of tokens."""
_MIN_EXPECTED = 10
"""Outcomes expected less often are pooled: the chi-squared limit is poor for small counts."""


def expect(condition: object, complaint: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(complaint)


def expect_batched(tree: PyTree, batch: int, name: str) -> None:
    """Checks that each array of a state has the batch as its first axis."""
    for leaf in jax.tree.leaves(tree):
        shape = np.shape(leaf)
        expect(shape[:1] == (batch,), f"{name} has an array of {shape} for a batch of {batch}.")


def p_value(samples: np.ndarray | jax.Array, law: Law) -> float:
    """Returns the p-value of Pearson's chi-squared test, or 0 if a sample is impossible."""
    seen = Counter(map(tuple, np.asarray(samples).reshape(len(samples), -1).tolist()))
    if seen.keys() - law.keys():
        return 0.0
    observed = np.array([seen[outcome] for outcome in law])
    expected = np.array(list(law.values())) * len(samples) / sum(law.values())
    if (rare := expected < _MIN_EXPECTED).any():
        observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    statistic = ((observed - expected) ** 2 / expected).sum()
    return float(chi2.sf(statistic, len(observed) - 1.0)) if len(observed) > 1 else 1.0
