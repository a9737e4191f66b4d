"""Verifiers: which drafted tokens to keep, and the token that follows them."""

from specjax.verify.exact import block, rejection
from specjax.verify.protocol import Evidence, Verdict, Verifier
from specjax.verify.rules import Rule, verifier

__all__ = ["Evidence", "Rule", "Verdict", "Verifier", "block", "rejection", "verifier"]
