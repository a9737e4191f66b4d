"""Exact distributions, worked out without the package, and a test of samples against them."""

from collections import Counter

import numpy as np
from scipy import stats

LEVEL = 1e-4
"""Each test is seeded. A right sampler passes it with probability 1 - LEVEL over the seeds."""


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0):
    """Temperature, top-k and top-p, by sorting."""
    logits = np.asarray(logits, np.float64)
    probs = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-logits)
    probs[order[top_k or len(probs) :]] = 0
    before = np.cumsum(probs[order]) - probs[order]
    probs[order[before >= top_p * probs.sum()]] = 0
    return probs / probs.sum()


def joint_law(table, prompt, length, **options):
    """The probability of each continuation under a `Table`."""
    logits, law = np.asarray(table.logits), {(): 1.0}
    for _ in range(length):
        law = {
            (*start, token): chance * p
            for start, chance in law.items()
            for token, p in enumerate(filtered(logits[(*prompt, *start)[-2:]], **options))
            if p > 0
        }
    return law


def p_value(samples, law):
    """Pearson's test, with rare outcomes pooled. An impossible sample gives 0."""
    seen = Counter(tuple(np.atleast_1d(sample).tolist()) for sample in np.asarray(samples))
    if seen.keys() - law.keys():
        return 0.0
    observed = np.array([seen[outcome] for outcome in law])
    expected = np.array(list(law.values())) * len(samples) / sum(law.values())
    if (rare := expected < 10).any():
        observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    return stats.chisquare(observed, expected).pvalue


def of_tokens(probs):
    return {(token,): float(p) for token, p in enumerate(probs) if p > 0}
