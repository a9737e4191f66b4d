"""Verifiers, which decide how many drafts to accept and which token follows them."""

from specjax.verify.exact import block, rejection
from specjax.verify.protocol import Evidence, Verdict, Verifier
from specjax.verify.rules import Rule, verifier

__all__ = ["Evidence", "Rule", "Verdict", "Verifier", "block", "rejection", "verifier"]
