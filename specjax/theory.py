"""What speculation should gain, after Leviathan et al. (arXiv 2211.17192, section 3).

The formulas describe the `rejection` verifier, and take each draft to be kept independently with
probability `alpha`. The `block` verifier keeps at least as much.
"""

import math
from numbers import Integral

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax.errors import OptionError

__all__ = ["acceptance", "best_num_draft", "expected_tokens", "operations", "speedup"]


def acceptance(p: ArrayLike, q: ArrayLike) -> jax.Array:
    """The chance that a draft from q is kept for the target p: sum(min(p, q)) on the last axis.

    >>> round(float(acceptance([0.6, 0.4], [0.8, 0.2])), 3)
    0.8
    """
    return jnp.minimum(jnp.asarray(p), jnp.asarray(q)).sum(-1)


def expected_tokens(alpha: float, k: int) -> float:
    """Tokens from a round of k drafts: 1 + alpha + ... + alpha^k.

    >>> expected_tokens(0.5, 2)
    1.75
    """
    if not 0 <= alpha <= 1:
        raise OptionError(f"alpha is a probability, so it must be from 0 to 1, not {alpha}.")
    if not isinstance(k, Integral) or k < 0:
        raise OptionError(f"k must be a whole number of drafts, 0 or more, not {k}.")
    return math.fsum(alpha**i for i in range(k + 1))


def speedup(alpha: float, k: int, cost: float = 0.0) -> float:
    """Speed over plain decoding, when a draft step takes `cost` times as long as the target's.

    >>> round(speedup(0.8, 5, 0.0), 2)
    3.69
    """
    return expected_tokens(alpha, k) / (k * _checked(cost) + 1)


def operations(alpha: float, k: int, cost: float = 0.0) -> float:
    """Arithmetic over plain decoding, when the draft does `cost` times the target's for a token.

    >>> round(operations(0.8, 5, 0.0), 2)
    1.63
    """
    return (k * _checked(cost) + k + 1) / expected_tokens(alpha, k)


def best_num_draft(alpha: float, cost: float, *, limit: int = 64) -> int:
    """The smallest k up to `limit` with the greatest speed-up. 0 means: do not speculate.

    >>> best_num_draft(0.8, 0.05), best_num_draft(0.3, 0.5)
    (8, 0)
    """
    return max(range(limit + 1), key=lambda k: speedup(alpha, k, cost))


def _checked(cost: float) -> float:
    if not 0 <= cost < math.inf:
        raise OptionError(f"cost is a ratio of draft to target, so 0 or more, not {cost}.")
    return cost
