"""Drafters: cheap guesses at the target's next tokens."""

from specjax.draft.choice import drafter
from specjax.draft.lookup import Lookup
from specjax.draft.model import ModelDrafter
from specjax.draft.protocol import Context, Drafter, Proposal, Span

__all__ = ["Context", "Drafter", "Lookup", "ModelDrafter", "Proposal", "Span", "drafter"]
