"""Counts of tokens that the claimed settings could not have produced."""

from typing import NamedTuple

import numpy as np
import scipy

from specjax.measure.auditing.binning import LOGIT_NOISE, BinnedLogits
from specjax.measure.auditing.claims import Claim
from specjax.text.tokenizer import Tokenizer

_FAR = 2.0
"""A token this many logits past a filter's edge is five times further than rounding explains."""
_ID_RATES, _TEXT_RATES = (1e-3, 1e-7), (5e-3, 2e-3)
"""The shares of tokens past the bound, and far past it, that an honest sampler is allowed.
Text is allowed more than ids, since it may not encode to the tokens that were sampled."""
_UPSET_RATE = 0.15
"""How often rounding may pick a greedy runner-up that is behind by over half of `LOGIT_NOISE`."""
_LOOKAHEAD = 16
"""The tokens decoded to see how a text goes on. They should outspan any one other token."""


class Violations(NamedTuple):
    """Counts that add up over completions."""

    tested: float
    """The number of tokens that were tested."""
    found: np.ndarray
    """The tokens past the bound, those far past it, and the greedy runners-up that won."""
    allowed: np.ndarray
    """How many of each kind an honest sampler may give on average."""

    @property
    def p_value(self) -> float:
        """The smallest of the three Poisson tails, with a Bonferroni correction."""
        tails = np.where(self.found, scipy.special.pdtrc(self.found - 1, self.allowed), 1)
        return float(min(1, len(tails) * tails.min()))


def count_violations(claim: Claim, logits: BinnedLogits, tokenizer: Tokenizer | None) -> Violations:
    """Counts the violations in one completion.

    In text, counting stops at the first violation where the provider may have split the text
    differently, since from there on it and the reference have read different tokens.
    """
    possible = logits.bounds(claim.sampler)[1]
    past, tested = possible - logits.at_chosen(logits.gaps), slice(None)

    def has_other_split(at: int, tokenizer: Tokenizer) -> bool:
        """Whether another token that is allowed here also spells the start of the rest."""
        rest = tokenizer.decode_continuation(claim.tokens[at : at + _LOOKAHEAD].tolist())
        ids = logits.ids[at]
        others = ids[(logits.gaps[at] >= possible[at]) & (ids >= 0) & (ids != claim.tokens[at])]
        pieces = (tokenizer.decode_continuation([token]) for token in others.tolist())
        return any(piece and rest.startswith(piece) for piece in pieces)

    if claim.from_text and tokenizer:
        doubts = (
            at
            for at in np.flatnonzero(past > 0).tolist()
            if has_other_split(at, tokenizer) or has_other_split(max(at - 1, 0), tokenizer)
        )
        tested = slice(1, next(doubts, -1))  # providers trim both ends
    past, kept, greedy = past[tested], logits.select(tested), not claim.sampler.temperature
    close = (kept.gaps < -LOGIT_NOISE / 2) & (kept.gaps >= -LOGIT_NOISE) & greedy
    found = (past > 0).sum(), (past > _FAR - LOGIT_NOISE).sum(), kept.at_chosen(close).sum()
    allowed = len(past) * np.array(_TEXT_RATES if claim.from_text else _ID_RATES)
    return Violations(len(past), np.array(found), np.append(allowed, _UPSET_RATE * close.sum()))
