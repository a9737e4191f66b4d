"""`num_draft="auto"`: a draft is made, and then checked, only while it is expected to pay.

A draft at slot j adds a token if it and all before it are kept. That chance, times what a token
has lately cost, is its worth in seconds; against it stand the seconds that it adds to the round.
Each choice is made from what was known before the draft was drawn, so the output stays exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.draft.protocol import TYPICAL, Proposal
from specjax.verify import Evidence

_BINS = 5
_MEMORY = 0.99
"""Evidence fades each round, which is what brings a drafter back after a bad stretch."""


class Costs(NamedTuple):
    """Seconds for the whole batch, at a short and at a long context."""

    contexts: Float[Array, "*batch 2"]
    draft: Float[Array, "*batch 2"]
    """One step of the drafter."""
    verify: Float[Array, "*batch k+1 2"]
    """The rest of the round, with 0 to k drafts in each row."""


class Pace(NamedTuple):
    """The costs, and what each row has learnt of its drafts."""

    costs: Costs
    promised: Float[Array, "batch 2 bins"]
    """The sum of the judged drafts' confidence, by whether they were free and by its level."""
    kept: Float[Array, "batch 2 bins"]
    """The sum of their chances of being kept."""
    steps: Float[Array, " batch"]
    """The drafter's steps whose prefix was kept."""
    seconds: Float[Array, " batch"]
    tokens: Float[Array, " batch"]


def start(costs: Costs) -> Pace:
    """For costs with a row each. A token is first taken to cost two thirds of a plain pass."""
    batch = len(costs.draft)
    return Pace(
        costs,
        promised=jnp.zeros((batch, 2, _BINS), jnp.float32),
        kept=jnp.zeros((batch, 2, _BINS), jnp.float32),
        steps=jnp.zeros(batch, jnp.float32),
        seconds=4 * costs.verify[:, 0, 0],
        tokens=jnp.full(batch, 6, jnp.float32),
    )


def worth_drafting(
    pace: Pace,
    lengths: Int[Array, " batch"],
    running: Bool[Array, " batch"],
    confidence: Float[Array, "batch k"],
    slot: Int[Array, ""],
    able: Bool[Array, " batch"],
) -> Bool[Array, " batch"]:
    """The rows to take another step for. The running rows share its cost, so it is all or none of
    those that would gain."""
    draft, verify = costs_at(pace.costs, lengths)
    chances = _chances(pace, confidence, jnp.zeros(len(lengths), bool))
    reached = jnp.where(jnp.arange(chances.shape[1])[None] < slot, chances, 1).prod(-1)
    typical = (pace.kept[:, 0].sum(-1) + TYPICAL) / (pace.steps + 1)
    worth = jnp.broadcast_to((reached * typical * _price(pace))[:, None], chances.shape)
    gains = _gains(worth, typical, draft, verify).take(slot, axis=1, mode="clip")
    wanted = able & (gains > 0)
    return wanted & (gains.sum(where=wanted) > draft.sum(where=running))


def worth_checking(pace: Pace, lengths: Array, proposal: Proposal) -> Int[Array, " batch"]:
    """How many of each row's drafts the target should read."""
    (confidence, free), (draft, verify) = proposal.hints, costs_at(pace.costs, lengths)
    chances = _chances(pace, confidence, free)
    worth = jnp.cumprod(chances, -1) * _price(pace)[:, None]
    pays = _gains(worth, chances[:, 0], jnp.where(free, 0, draft), verify) > 0
    return jnp.minimum(jnp.cumprod(pays, -1).sum(-1, dtype=jnp.int32), proposal.counts)


@jax.vmap
def _gains(worth: Array, rate: Array, draft: Array, verify: Array) -> Array:
    """The seconds gained by checking each slot, with the best number of drafts after it.

    A wider pass may cost much for its first draft and little for the rest. The later drafts are
    taken to be kept at some `rate`: their own confidence would tell of this slot's token.
    """
    slots = jnp.arange(len(worth))
    later = slots[None] - slots[:, None]
    tokens = jnp.cumsum(jnp.where(later >= 0, rate ** jnp.maximum(later, 0), 0), -1)
    gains = worth[:, None] * tokens - (verify[None, 1:] - verify[:-1, None]) - later * draft
    return jnp.where(later >= 0, gains, -jnp.inf).max(-1)


def learn(
    pace: Pace,
    lengths: Int[Array, " batch"],
    proposal: Proposal,
    evidence: Evidence,
    committed: Int[Array, " batch"],
) -> Pace:
    """A draft counts by its sum of min(p, q), which is steadier than whether it was kept."""
    checked, overlaps = evidence.num_drafted, evidence.overlaps
    (confidence, free), (draft, verify) = proposal.hints, costs_at(pace.costs, lengths)
    confidence = confidence[:, : overlaps.shape[1]]
    judged = jnp.arange(overlaps.shape[1])[None] < jnp.minimum(checked, committed)[:, None]
    cells = jnp.arange(len(free))[:, None], free.astype(jnp.int32)[:, None], _bin(confidence)
    steps = jnp.where(free, 0, proposal.counts)
    spent = steps * draft + jnp.take_along_axis(verify, checked[:, None], 1)[:, 0]
    return Pace(
        pace.costs,
        promised=(_MEMORY * pace.promised).at[cells].add(jnp.where(judged, confidence, 0)),
        kept=(_MEMORY * pace.kept).at[cells].add(jnp.where(judged, overlaps, 0)),
        steps=_MEMORY * pace.steps + jnp.minimum(steps, committed),
        seconds=jnp.where(committed > 0, _MEMORY * pace.seconds + spent, pace.seconds),
        tokens=jnp.where(committed > 0, _MEMORY * pace.tokens + committed, pace.tokens),
    )


def _price(pace: Pace) -> Array:
    return pace.seconds / pace.tokens


def _chances(pace: Pace, confidence: Array, free: Array) -> Array:
    """Confidence, corrected by how drafts of that level have fared, or failing that all drafts."""
    tables = pace.promised, pace.kept
    promised, kept = (jnp.where(free[:, None], x[:, 1], x[:, 0]) for x in tables)
    overall = (kept.sum(-1, keepdims=True) + 2) / (promised.sum(-1, keepdims=True) + 2)
    ratios = jnp.take_along_axis((kept + 3 * overall) / (promised + 3), _bin(confidence), 1)
    return jnp.minimum(confidence * ratios, 1)


def _bin(confidence: Array) -> Array:
    return jnp.clip(confidence * _BINS, 0, _BINS - 1).astype(jnp.int32)


@jax.vmap
def costs_at(costs: Costs, length: Array) -> tuple[Array, Array]:
    """Attention makes a cost linear in the context. Past the long one all widths grow alike, since
    their own slopes would magnify the noise in the timings."""
    short, long = costs.contexts
    share = jnp.maximum(length - short, 0) / jnp.maximum(long - short, 1)

    def at(seconds: Array) -> Array:
        slope = seconds[..., 1] - seconds[..., 0]
        return seconds[..., 0] + share.clip(max=1) * slope + (share - 1).clip(0) * slope.mean()

    return at(costs.draft), at(costs.verify)
