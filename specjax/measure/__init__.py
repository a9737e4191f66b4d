"""Measurements of what speculation gains, and of what lossy shortcuts cost."""

from specjax.measure.auditing.auditor import audit
from specjax.measure.auditing.report import Audit
from specjax.measure.benchmark import Report, bench
from specjax.measure.comparison import Comparison
from specjax.measure.planning import Candidate, Plan, plan
from specjax.measure.sweeping.sweeper import Sweep, sweep
