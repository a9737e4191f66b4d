"""Exact distributions, and a test of samples against them."""

from specjax.testing.basics import LEVEL, p_value
from specjax.testing.reference import filtered
from specjax.testing.table import joint_law

__all__ = ["LEVEL", "filtered", "joint_law", "of_tokens", "p_value"]


def of_tokens(probs):
    return {(token,): float(p) for token, p in enumerate(probs) if p > 0}
