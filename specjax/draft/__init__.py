"""Drafters: cheap guesses at the target's next tokens."""

from specjax.draft.model import ModelDrafter, check_pair, drafter
from specjax.draft.protocol import Context, Drafter, Proposal, Span

__all__ = ["Context", "Drafter", "ModelDrafter", "Proposal", "Span", "check_pair", "drafter"]
