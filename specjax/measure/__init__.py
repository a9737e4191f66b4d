"""Measurements of what speculation gains."""

from specjax.measure.benchmark import Report, bench
from specjax.measure.comparison import Comparison

__all__ = ["Comparison", "Report", "bench"]
