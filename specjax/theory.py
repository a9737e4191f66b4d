"""The gain to expect from speculation, after Leviathan et al. (2023, arXiv 2211.17192), section 3.

The formulas describe the `rejection` verifier, and assume that each draft is accepted independently
with the same probability `alpha`. The `block` verifier accepts at least as many on average.
"""

import math
from numbers import Integral

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax.errors import OptionError

__all__ = ["acceptance", "best_num_draft", "expected_tokens", "operations", "speedup"]


def acceptance(p: ArrayLike, q: ArrayLike) -> jax.Array:
    """Returns the probability that a draft from q is accepted when the target's distribution is p.

    ::

        alpha = sum over x of min(p(x), q(x))

    That is 1 minus the total variation distance between p and q.

    Args:
        p: The target's probabilities, with the vocabulary on the last axis.
        q: The drafter's probabilities, in a shape that broadcasts against `p`.

    Returns:
        `alpha`, in the shape of the other axes.

    Examples:
        >>> import specjax
        >>> round(float(specjax.theory.acceptance([0.6, 0.4], [0.8, 0.2])), 3)
        0.8
    """
    return jnp.minimum(jnp.asarray(p), jnp.asarray(q)).sum(-1)


def expected_tokens(alpha: float, k: int) -> float:
    """Returns the mean number of tokens that a round of k drafts commits.

    ::

        E = 1 + alpha + ... + alpha^k = (1 - alpha^(k + 1)) / (1 - alpha)

    Args:
        alpha: The probability that a draft is accepted, from 0 to 1.
        k: The number of drafts in a round, 0 or more.

    Returns:
        E, from 1 to k + 1. It counts the token that follows the accepted drafts.

    Raises:
        OptionError: If `alpha` or `k` is out of range.

    Examples:
        >>> import specjax
        >>> specjax.theory.expected_tokens(0.5, 2)
        1.75
    """
    if not 0 <= alpha <= 1:
        raise OptionError(f"alpha is a probability, so it must be from 0 to 1, not {alpha}.")
    if not isinstance(k, Integral) or k < 0:
        raise OptionError(f"k must be a whole number of drafts, 0 or more, not {k}.")
    return math.fsum(alpha**i for i in range(k + 1))


def speedup(alpha: float, k: int, cost: float = 0.0) -> float:
    """Returns how many times faster speculation is than plain decoding.

    ::

        speedup = expected_tokens(alpha, k) / (k cost + 1)

    This assumes that the target scores k + 1 tokens in the time that it takes for one.

    Args:
        alpha: The probability that a draft is accepted, from 0 to 1.
        k: The number of drafts in a round, 0 or more.
        cost: The time of one draft step, divided by that of one step of the target.

    Returns:
        The ratio of the two speeds. Below 1, speculation is slower.

    Raises:
        OptionError: If an argument is out of range.

    Examples:
        >>> import specjax
        >>> round(specjax.theory.speedup(0.8, 5, cost=0.05), 2)
        2.95
    """
    return expected_tokens(alpha, k) / (k * _checked_cost(cost) + 1)


def operations(alpha: float, k: int, cost: float = 0.0) -> float:
    """Returns how many times more arithmetic speculation does than plain decoding, per token.

    ::

        operations = (k cost + k + 1) / expected_tokens(alpha, k)

    Args:
        alpha: The probability that a draft is accepted, from 0 to 1.
        k: The number of drafts in a round, 0 or more.
        cost: The drafter's arithmetic for one token, divided by the target's.

    Returns:
        The ratio of the two amounts of arithmetic, which is at least 1.

    Raises:
        OptionError: If an argument is out of range.

    Examples:
        >>> import specjax
        >>> round(specjax.theory.operations(0.8, 5), 2)
        1.63
    """
    return (k * _checked_cost(cost) + k + 1) / expected_tokens(alpha, k)


def best_num_draft(alpha: float, cost: float, *, limit: int = 64) -> int:
    """Returns the number of drafts k that maximises `speedup(alpha, k, cost)`.

    Args:
        alpha: The probability that a draft is accepted, from 0 to 1.
        cost: The time of one draft step, divided by that of one step of the target.
        limit: The greatest k to consider.

    Returns:
        The smallest k with the greatest speed-up. 0 means that speculation does not pay.

    Raises:
        OptionError: If `alpha` or `cost` is out of range.

    Examples:
        >>> import specjax
        >>> specjax.theory.best_num_draft(0.8, cost=0.05)
        8
        >>> specjax.theory.best_num_draft(0.3, cost=0.5)
        0
    """
    return max(range(limit + 1), key=lambda k: speedup(alpha, k, cost))


def _checked_cost(cost: float) -> float:
    if not 0 <= cost < math.inf:
        raise OptionError(f"cost is a ratio of draft to target, so 0 or more, not {cost}.")
    return cost
