"""Constraints: which tokens may be written."""

from specjax.constraints.protocol import Constraint
