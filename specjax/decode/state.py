"""What decoding carries from round to round, and what each round reports."""

from enum import IntEnum
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int, Key

from specjax.decode.pace import Pace
from specjax.sampling import Grammar, History


class Status(IntEnum):
    RUNNING = 0
    STOP = 1
    """An end token was committed."""
    LENGTH = 2
    """The budget or the context is used up."""
    INVALID = 3
    """The target's logits for the next token describe no distribution, or the prompt's length
    does not fit."""


class Counts(NamedTuple):
    """Each row's tally of speculation. Drafts after an end token are not counted."""

    rounds: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    judged: Int[Array, " batch"]
    """Drafts whose whole prefix was committed."""
    overlap: Float[Array, " batch"]
    """The sum of min(p, q) over the judged drafts: their expected number of acceptances."""
    distance: Float[Array, " batch"]
    """The sum over the tokens of the total variation from p, under a verifier with `emitted`."""


class State(NamedTuple):
    """A batch in the middle of decoding. Each array leads with the batch axis.

    The target's cache holds every committed token but the newest, which opens the next round.
    """

    keys: Key[Array, " batch"]
    tokens: Int[Array, "batch capacity"]
    """The prompt and then the output, up to `lengths`."""
    lengths: Int[Array, " batch"]
    prompt_lengths: Int[Array, " batch"]
    logprobs: Float[Array, "batch capacity"]
    """Of each generated token under the target's raw logits; 0 elsewhere."""
    sampling_logprobs: Float[Array, "batch capacity"]
    """The same after all the options."""
    top_tokens: Int[Array, "batch capacity n"]
    """The `options.top_logprobs` likeliest tokens for each generated position, likeliest first."""
    top_logprobs: Float[Array, "batch capacity n"]
    status: Int[Array, " batch"]
    counts: Counts
    cache: Any
    draft: Any
    pace: Pace | None = None
    """Only where the number of drafts is automatic."""
    grammar: Grammar | None = None
    """Only where some row's output is constrained."""

    @property
    def done(self) -> Bool[Array, " batch"]:
        return self.status != int(Status.RUNNING)

    @property
    def history(self) -> History:
        return History(self.tokens, self.prompt_lengths, self.lengths, self.grammar)


class Info(NamedTuple):
    """One round. A row's first `committed` tokens are its new output."""

    tokens: Int[Array, "batch k+1"]
    committed: Int[Array, " batch"]
    counts: Counts
