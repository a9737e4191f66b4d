"""Contract tests for a model, a drafter or a verifier of your own.

Each check is seeded, needs no test framework, and raises `AssertionError` with what went wrong.
"""

from specjax.testing.drafters import check_drafter
from specjax.testing.models import check_model
from specjax.testing.table import toy_model
from specjax.testing.verifiers import check_verifier

__all__ = ["check_drafter", "check_model", "check_verifier", "toy_model"]
