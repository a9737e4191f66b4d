"""Drafts under a grammar. Where it leaves one choice, the draft is that token."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.draft import Proposal
from specjax.loops import short_scan
from specjax.sampling import Grammar


def within(grammar: Grammar, logits: Array, drafts: Int[Array, "batch k"], slot: Array) -> Array:
    """A drafter's logits for one slot, masked. A forced token may be outside its vocabulary."""
    states = grammar.path(drafts, jnp.full((len(drafts), 1), slot))
    logits = jnp.where(grammar.forced(states[:, 0])[:, None] >= 0, 0, logits)
    return jnp.where(grammar.allowed(states)[:, 0], logits, -jnp.inf)


def with_forced(proposal: Proposal, grammar: Grammar, limits: Int[Array, " batch"]) -> Proposal:
    """Each choice depends on the slots before it alone, which keeps the output exact."""

    def visit(carry: tuple[Array, ...], column: tuple[Array, Array]) -> Any:
        (states, going, following), (slot, draft) = carry, column
        forced = grammar.forced(states)
        following &= slot < proposal.counts
        going &= (slot < limits) & (following | (forced >= 0)) & (states > 0)
        token = jnp.where(forced >= 0, forced, draft).astype(jnp.int32)
        # The drafter's later tokens followed its own, so they are no use after another.
        carry = grammar.after(states, token), going, following & (token == draft)
        return carry, (token, forced >= 0, going)

    columns = jnp.arange(proposal.tokens.shape[1]), proposal.tokens.T
    _, found = short_scan(visit, (grammar.state, limits > 0, limits > 0), columns)
    tokens, certain, live = (x.T for x in found)
    sure = jax.nn.one_hot(tokens, proposal.probs.shape[-1])
    (confidence, free), counts = proposal.hints, live.sum(-1, dtype=jnp.int32)
    probs = jnp.where(certain[..., None], sure, proposal.probs)
    free |= proposal.counts == 0
    return Proposal(tokens, probs, counts, jnp.where(certain, 1, confidence), free)
