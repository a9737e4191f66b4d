"""Tokens that the claimed settings could not have produced."""

from typing import NamedTuple

import numpy as np
import scipy

from specjax.measure.auditing.claims import Claim
from specjax.measure.auditing.ladder import NOISE, Ladder
from specjax.text.tokenizer import Tokenizer

_FAR = 2.0
"""Logits past the bound."""
_HONEST = {False: (1e-3, 1e-7), True: (5e-3, 2e-3)}
"""The rates of tokens past the bound and far past it that are let pass, for ids and for text."""
_UPSETS = 0.15
"""How often rounding may pick a greedy runner-up that is behind by over half of `NOISE`."""


class Strays(NamedTuple):
    """Counts that add up over records."""

    judged: float
    found: np.ndarray
    """Tokens past the bound, those far past it, and upsets."""
    allowed: np.ndarray
    """How many of each an honest sampler may give on average."""

    @property
    def p_value(self) -> float:
        """Poisson's tail, for the worst of them."""
        tails = [
            scipy.special.pdtrc(n - 1, mean) if n else 1 for n, mean in zip(*self[1:], strict=True)
        ]
        return float(min(1, len(tails) * min(tails)))


def strays(
    claim: Claim, ladder: Ladder, possible: np.ndarray, tokenizer: Tokenizer | None
) -> Strays:
    """In text, it stops where the sampler may have split the text otherwise, since the two of them
    have read different tokens from there on."""
    past, judged = possible - ladder.at_chosen(ladder.gaps), slice(None)
    if claim.from_text and tokenizer:
        doubts = (
            at
            for at in np.flatnonzero(past > 0).tolist()
            if any(_splits(claim, ladder, possible, i, tokenizer) for i in (at, max(at - 1, 0)))
        )
        judged = slice(1, next(doubts, -1))  # providers trim both ends
    past, ladder = past[judged], ladder.select(judged)
    close = (ladder.gaps < -NOISE / 2) & (ladder.gaps >= -NOISE) & (not claim.sampler.temperature)
    found = (past > 0).sum(), (past > _FAR - NOISE).sum(), ladder.at_chosen(close).sum()
    allowed = *(rate * len(past) for rate in _HONEST[claim.from_text]), _UPSETS * close.sum()
    return Strays(len(past), np.array(found), np.array(allowed))


def _splits(
    claim: Claim, ladder: Ladder, possible: np.ndarray, at: int, tokenizer: Tokenizer
) -> bool:
    """Whether another token that is allowed here also spells the start of the rest."""
    rest = tokenizer.decode_continuation(claim.tokens[at : at + 16].tolist())
    ids = ladder.ids[at]
    others = ids[(ladder.gaps[at] >= possible[at]) & (ids >= 0) & (ids != claim.tokens[at])]
    pieces = (tokenizer.decode_continuation([token]) for token in others.tolist())
    return any(piece and rest.startswith(piece) for piece in pieces)
