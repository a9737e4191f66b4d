"""Drafters: cheap guesses at the target's next tokens."""

from specjax.draft.choice import drafter
from specjax.draft.lookup import Lookup
from specjax.draft.protocol import Context, Drafter, Proposal, Span

__all__ = ["Context", "Drafter", "Lookup", "Proposal", "Span", "drafter"]
