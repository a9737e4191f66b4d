"""Measurements of what speculation gains."""

from specjax.measure.advice import Candidate, Plan
from specjax.measure.benchmark import Report, bench
from specjax.measure.comparison import Comparison
from specjax.measure.planning import plan

__all__ = ["Candidate", "Comparison", "Plan", "Report", "bench", "plan"]
