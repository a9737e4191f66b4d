"""The middle stages of a round: the target scores the drafts, and the verifier judges them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.drafting import Drafts
from specjax.decode.inputs import RoundInputs
from specjax.decode.state import State, constraint_of
from specjax.draft.protocol import layers_of
from specjax.models.model import Output
from specjax.ops import PADDING, Block, peak
from specjax.sampling import Keys, adjust, distribution, permitted
from specjax.verify import Evidence, Verdict


class Scores(NamedTuple):
    """One pass of the target."""

    block: Block
    output: Output


class Judgement(NamedTuple):
    """What the verifier decided of each row, and by what."""

    probs: Float[Array, "batch k+1 vocab"]
    """The target's distribution in each slot."""
    overlaps: Float[Array, "batch k"]
    """Each slot's chance of acceptance."""
    verdict: Verdict
    valid: Bool[Array, "batch k+1"]
    """Whether the target read each slot, and its logits there describe a distribution."""
    emitted: Float[Array, "batch k+1 vocab"] | None
    """What a lossy verifier draws each slot's token from, if it says."""


@jax.named_scope("score")
def score(inputs: RoundInputs, drafts: Drafts, state: State) -> Scores:
    """The target reads each row's newest token and then its drafts, but no forbidden one."""
    newest, last = state.lengths[:, None] - 1, newest_tokens(state)[:, None]
    slots = jnp.arange(drafts.tokens.shape[1] + 1, dtype=jnp.int32)[None]
    allowed = jnp.hstack([jnp.ones_like(last, bool), constraint_of(state).allows(drafts.tokens)])
    live = allowed & (slots <= drafts.counts[:, None]) & ~state.done[:, None]
    block = Block(jnp.hstack([last, drafts.tokens]), jnp.where(live, newest + slots, PADDING))
    return Scores(block, inputs.target.read_block(block, state.cache, layers_of(inputs.drafter)))


@jax.named_scope("verify")
def verify(inputs: RoundInputs, drafts: Drafts, scores: Scores, state: State) -> Judgement:
    """Turns the target's logits into p, as the drafter's were turned into q, and judges by both."""
    options, verifier = inputs.options, inputs.verifier
    slots = jnp.arange(scores.block.tokens.shape[1], dtype=jnp.int32)
    logits = constraint_of(state).mask_target(scores.output.logits, drafts.tokens)
    logits = adjust(logits, options, state.history, drafts.tokens, slots)
    logits, valid = where_valid(logits, scores.block)
    probs = distribution(logits, options)
    logits = logits if verifier.exact else permitted(logits, probs, options)
    greedy = options.temperature == 0
    evidence = Evidence(drafts.tokens, drafts.counts, drafts.probs, probs, logits, greedy)
    verdict = jax.vmap(lambda *row: verifier(*row))(Keys(state.keys, state.lengths), evidence)
    return Judgement(probs, evidence.overlaps, verdict, valid, inputs.emitted(evidence))


def newest_tokens(state: State) -> Int[Array, " batch"]:
    return jnp.take_along_axis(state.tokens, state.lengths[:, None] - 1, 1, mode="clip")[:, 0]


def where_valid(logits: Array, block: Block) -> tuple[Array, Bool[Array, "batch tokens"]]:
    """The logits with zeros where they describe no distribution, so no verifier meets a NaN."""
    valid = jnp.isfinite(peak(logits)) & (block.positions < PADDING)
    return jnp.where(valid[..., None], logits, 0), valid
