"""Estimates with standard errors over prompts, since the tokens of a text are not independent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A measured figure. It formats as "value ± error".

    Attributes:
        value: The figure over all the prompts.
        error: Its standard error, or None if there was only one prompt.
    """

    value: float
    error: float | None

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}}" + ("" if self.error is None else f" ± {self.error:{spec}}")


def jackknife(metric: Callable[..., np.ndarray], *columns: Sequence[float]) -> Estimate | None:
    """A function of the columns' sums, with its error from leaving out each prompt in turn.

    Each column has an entry for each prompt. The result is None if the function is not finite.

    >>> f"{jackknife(np.divide, [1, 2, 3], [1, 1, 1]):.3f}"
    '2.000 ± 0.577'
    """
    table = np.array(columns, np.float64)
    table = table[:, table.any(0)]
    with np.errstate(divide="ignore", invalid="ignore"):
        value, others = metric(*table.sum(1)), metric(*(table.sum(1, keepdims=True) - table))
    if not np.isfinite(value):
        return None
    known = len(others) > 1 and np.isfinite(others).all()
    return Estimate(float(value), float(others.std() * (len(others) - 1) ** 0.5) if known else None)


def ratio(amounts: Sequence[float], sizes: Sequence[float]) -> Estimate | None:
    """The sum of the amounts over the sum of the sizes. None if there is nothing to divide by."""
    return jackknife(np.divide, amounts, sizes)
