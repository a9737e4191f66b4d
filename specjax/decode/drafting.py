"""The first stage of a round: the drafter proposes, within the constraint and the policy."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.inputs import RoundInputs
from specjax.decode.state import State, constraint_of, rows_of
from specjax.draft import Context, Proposal
from specjax.draft.protocol import FixedSteps, Unrolled, check_shapes
from specjax.policies import DraftPolicy, DraftSummary, Outcome, Rows
from specjax.policies.protocol import TreeShape
from specjax.sampling import Keys, Options, adjust, distribution


class Drafts(NamedTuple):
    """The drafts that go to the target. Those from a row's count on only fill the shape."""

    tokens: Int[Array, "batch slots"]
    probs: Float[Array, "batch slots vocab"]
    counts: Int[Array, " batch"]
    summary: DraftSummary
    """Of all that were made, verified or not."""

    @classmethod
    def of(cls, proposal: Proposal) -> Self:
        """All of a drafter's proposal."""
        confidence, costs_nothing = proposal.hints
        steps = jnp.where(costs_nothing, 0, proposal.counts)
        summary = DraftSummary(proposal.counts, confidence, jnp.zeros_like(confidence, bool), steps)
        return cls(proposal.tokens, proposal.probs, proposal.counts, summary)

    @property
    def off_the_path(self) -> int:
        return 0

    def teach(self, policy: DraftPolicy, rows: Rows, outcome: Outcome) -> DraftPolicy:
        return policy.update(rows, self.summary, outcome)

    def valid_prefix(self) -> Self:
        """Ends each row at a token that has no probability, as after a NaN, and zeroes the rest."""
        slots, at = jnp.arange(self.tokens.shape[1])[None], self.tokens[..., None]
        chosen = jnp.take_along_axis(self.probs, at, -1, mode="fill", fill_value=0)[..., 0]
        valid = (self.tokens >= 0) & (chosen > 0) & jnp.isfinite(self.probs.sum(-1))
        live = jnp.cumprod(valid & (slots < self.counts[:, None]), -1).astype(bool)
        return self._replace(
            tokens=jnp.where(live, self.tokens, 0).astype(jnp.int32),
            probs=jnp.where(live[..., None], self.probs, 0).astype(jnp.float32),
            counts=live.sum(-1, dtype=jnp.int32),
        )


class Path(NamedTuple):
    """The way that the target took through a tree, which is committed as `Drafts` are."""

    tokens: Int[Array, "batch slots"]
    counts: Int[Array, " batch"]
    """The levels at which the tree offered the target any draft."""
    off_the_path: Int[Array, " batch"]
    """How many more drafts the tree had."""
    shape: TreeShape

    def teach(self, policy: DraftPolicy, rows: Rows, outcome: Outcome) -> DraftPolicy:
        return policy.after_tree(rows, self.shape, outcome)


@jax.named_scope("draft")
def draft(inputs: RoundInputs, state: State) -> tuple[Drafts, State]:
    """Asks the drafter for as many drafts as each row has room for."""
    batch, vocab, k = len(state.lengths), inputs.target.vocab_size, inputs.options.num_draft
    if inputs.drafter is None or k == 0:
        tokens, counts = jnp.zeros((batch, 0), jnp.int32), jnp.zeros(batch, jnp.int32)
        return Drafts.of(Proposal(tokens, jnp.zeros((batch, 0, vocab)), counts)), state
    context = context_of(inputs, state)
    proposal, draft_state = inputs.drafter.propose(state.draft, context)
    check_shapes(proposal, context)
    proposal = proposal._replace(counts=jnp.clip(proposal.counts, 0, context.limits))
    edited, forced = constraint_of(state).edit(proposal, context.limits)
    # The steps stay those that the drafter took: a forced token adds a draft, but no step.
    summary = Drafts.of(proposal).summary._replace(counts=edited.counts, forced=forced)
    counts = jnp.clip(state.policy.num_to_verify(rows_of(state), summary), 0, edited.counts)
    return Drafts(edited.tokens, edited.probs, counts, summary), state._replace(draft=draft_state)


def room(state: State, options: Options) -> Int[Array, " batch"]:
    """How many more tokens each row may take."""
    budget = options.max_new_tokens - (state.lengths - state.prompt_lengths)
    space = state.tokens.shape[1] - state.lengths
    return jnp.where(state.done, 0, jnp.minimum(budget, space).clip(0))


def context_of(inputs: RoundInputs, state: State) -> Context:
    k, sampler, kind = inputs.options.num_draft, _Sampler(inputs, state), Context
    if inputs.target.placement.platform == "gpu":
        kind = Unrolled if state.policy.unroll else FixedSteps

    def should_draft(confidence: Array, slot: Array, able: Array) -> Array:
        return able & state.policy.should_draft(rows_of(state), confidence, slot, able)

    return kind(
        tokens=state.tokens,
        lengths=state.lengths,
        limits=jnp.clip(room(state, inputs.options) - 1, 0, k),
        num_draft=k,
        vocab_size=inputs.target.vocab_size,
        sample=sampler,
        worth=should_draft,
        allowed=sampler.mask,
    )


@dataclass(frozen=True, eq=False)
class _Sampler:
    """`Context.sample`. Its two halves are apart for drafters that also read the masked logits."""

    inputs: RoundInputs
    state: State

    def __call__(self, logits: Array, drafts: Array, slot: Array) -> tuple[Array, Array]:
        return self.after_mask(self.mask(logits, drafts, slot), drafts, slot)

    def mask(self, logits: Array, drafts: Array, slot: Array) -> Float[Array, "batch vocab"]:
        """The logits over the target's vocabulary, within the constraint."""
        vocab = self.inputs.target.vocab_size
        missing = (0, 0), (0, max(0, vocab - logits.shape[-1]))
        logits = jnp.pad(logits[:, :vocab], missing, constant_values=-jnp.inf)
        return constraint_of(self.state).mask_draft(logits, drafts, slot)

    def after_mask(self, logits: Array, drafts: Array, slot: Array) -> tuple[Array, Array]:
        options, state = self.inputs.options, self.state
        logits = adjust(logits[:, None], options, state.history, drafts, jnp.asarray(slot)[None])
        probs, keys = distribution(logits, options)[:, 0], Keys(state.keys, state.lengths)
        return jax.vmap(self.inputs.verifier.draw, (0, None, 0))(keys, slot, probs), probs
