"""Draft policies: how many tokens to draft in a round, and how many of them to verify."""

from specjax.policies.protocol import DraftPolicy, DraftSummary, Outcome, Rows

__all__ = ["DraftPolicy", "DraftSummary", "Outcome", "Rows"]
