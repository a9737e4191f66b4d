"""What the tokens add up to, against what the reference's own samples would.

Each check is a function of a token. Its mean, variance and skew under p are known at every
position, so its sum has a known law whatever the prompts. All of it is conditional on the token
being surely allowed and not an end token: then p is the plain softmax, wherever a filter's edge
fell, and it does not matter whether the provider shows its end token.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy

from specjax.measure.auditing.claims import Claim, Sampler
from specjax.measure.auditing.ladder import Ladder

EDGES = 0.0, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 1.0
"""Of the share of p that is on likelier tokens, which is uniform for p's own samples."""
BANDS = tuple(f"{low:g} to {high:g}" for low, high in itertools.pairwise(EDGES))
NAMES = "surprise", "confidence", "top 3", "top 10", "beyond 40", *BANDS

_MOST_SURPRISE = 15
_NEAR = (3, 0.02), (10, 0.002)
_ROUNDING, _COOL, _COLD = 0.01, 0.6, 0.2
"""Standard deviations a token that are put down to rounding. A cool temperature magnifies it, and
a cold one so much that only impossible tokens are looked for."""
_SPLITTING = 0.12
"""And in text, for each token expected from the far tail, which is where odd splits come from."""


class Sums(NamedTuple):
    """Over the tokens, for each of `NAMES`. They add up over records."""

    tokens: float
    allowance: float
    observed: np.ndarray
    expected: np.ndarray
    variance: np.ndarray
    third: np.ndarray

    @property
    def spread(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.variance, 1e-12))

    @property
    def slack(self) -> float:
        """The allowance, in standard deviations of a sum."""
        return self.allowance / np.sqrt(max(self.tokens, 1))

    @property
    def z(self) -> np.ndarray:
        """How far each sum is off beyond the allowance, and beyond half a token since it counts."""
        off = self.observed - self.expected
        return np.sign(off) * np.maximum((np.abs(off) - 0.5) / self.spread - self.slack, 0)

    @property
    def p_values(self) -> np.ndarray:
        """Two-sided. On the side of its skew, a sum's tail is a gamma's and not a normal's."""
        z, skew = np.abs(self.z), np.sign(self.z) * self.third / self.spread**3
        shape = 4 / np.maximum(skew, 1e-2) ** 2
        skewed = scipy.special.gammaincc(shape, shape + z * np.sqrt(shape))
        return np.minimum(1, 2 * np.maximum(scipy.special.ndtr(-z), skewed))


def usable(claim: Claim, ladder: Ladder) -> Ladder:
    """Without end tokens, or the first token of text, which providers trim."""
    kept = ~ladder.at_chosen(ladder.ends)
    kept[:1] &= not claim.from_text
    return ladder.select(kept)


def sums(ladder: Ladder, sampler: Sampler, from_text: bool, doubtful: int = 0) -> Sums:
    """`doubtful` is how many tokens may be missing for what they were, as a stop string's are."""
    sure, temperature = ladder.bounds(sampler)[0], sampler.temperature
    inside = (ladder.gaps >= sure[:, None]) & ~ladder.ends & (ladder.sizes > 0)
    counted = ladder.at_chosen(inside) & (inside.sum(-1) > 1) & (temperature >= _COLD)
    rungs = 1 + np.flatnonzero(inside.any(0)).max(initial=0)  # lower ones would only add zeros
    ladder, inside = ladder.select(counted).top(rungs), inside[counted, :rungs]
    p = np.where(inside, ladder.weights(temperature or 1), 0).astype(np.float64)
    p /= p.sum(-1, keepdims=True)
    values = _values(ladder, p)
    means = np.einsum("ctr,tr->ct", values, p)
    off = values - means[..., None]
    weighted = off * off * p
    observed = values[:, np.arange(len(p)), ladder.chosen]
    moments = weighted.sum((1, 2)), np.einsum("ctr,ctr->c", weighted, off)
    allowance = len(p) * _ROUNDING * max(1, _COOL / max(temperature, _COLD)) ** 2
    allowance += from_text * (_SPLITTING * means[NAMES.index("beyond 40")].sum() + doubtful)
    return Sums(len(p), allowance, observed.sum(-1), means.sum(-1), *moments)


def _values(ladder: Ladder, p: np.ndarray) -> np.ndarray:
    """[checks, tokens, rungs]."""
    each, above = p / np.maximum(ladder.sizes, 1), ladder.above
    surprise = -np.log(np.maximum(each, np.exp(-_MOST_SURPRISE)))
    # A verifier that keeps any of the top few lets in the hopeless ones as often as the close.
    near = [(above > 0) * (above < k) * np.log1p(rare / (each + 1e-4)) for k, rare in _NEAR]
    # A rung covers a stretch of the cumulative probability, and counts in each band by its share.
    below = np.array(EDGES)[:, None, None] - (p.cumsum(-1) - p)
    shares = np.clip(below / np.maximum(p, 1e-30), 0, 1)
    shares[-1] = 1
    return np.stack([surprise, each, *near, above >= 40, *np.diff(shares, axis=0)])
