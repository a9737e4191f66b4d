"""What decoding carries from round to round, and what each round reports."""

from enum import IntEnum
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from specjax.constraints.batch import Constrained, Unconstrained
from specjax.policies import DraftPolicy, Rows
from specjax.sampling import History


class Status(IntEnum):
    """Whether a row of a `State` has ended, and why.

    Attributes:
        RUNNING: It has not.
        STOP: An end token was committed.
        LENGTH: The budget or the context is used up.
        INVALID: The target's logits describe no distribution, or the prompt does not fit.

    Examples:
        >>> import specjax
        >>> specjax.Status(2)
        <Status.LENGTH: 2>
    """

    RUNNING = 0
    STOP = 1
    LENGTH = 2
    INVALID = 3


class Counts(NamedTuple):
    """Each row's tally of speculation. Drafts after an end token are not counted.

    Attributes:
        rounds: Passes of the target that added a token.
        drafted: Drafts that went to the verifier.
        accepted: Drafts that were committed.
        judged: Drafts whose whole prefix was committed.
        overlap: The sum of min(p, q) over the judged drafts: their expected number of acceptances.
        distance: The sum over the tokens of the total variation from p, under a lossy verifier.

    Examples:
        >>> import jax, specjax
        >>> target, options = specjax.testing.toy_model(0), specjax.Options(num_draft=2)
        >>> state = specjax.init(jax.random.key(0), target, target, [[1, 2]], [2], options)
        >>> state.counts.rounds.tolist()
        [0]
    """

    rounds: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    judged: Int[Array, " batch"]
    overlap: Float[Array, " batch"]
    distance: Float[Array, " batch"]

    @classmethod
    def zeros(cls, batch: int) -> Self:
        return cls(*(jnp.zeros(batch, kind) for kind in [jnp.int32] * 4 + [jnp.float32] * 2))


class State(NamedTuple):
    """A batch in the middle of decoding, as `init` and `step` return it.

    Each array leads with the batch axis, which has size 1 in a constraint that all rows share. The
    target's cache holds every committed token but the newest, which opens the next round.

    Attributes:
        keys: Each row's random key, from which every round derives its own.
        tokens: The prompt and then the output, up to `lengths`.
        lengths: The tokens in each row.
        prompt_lengths: How many of those are the prompt.
        logprobs: Each generated token's log-probability under the target's raw logits; else 0.
        sampling_logprobs: The same under the distribution that it was drawn from.
        top_tokens: The `options.top_logprobs` likeliest tokens at each generated position.
        top_logprobs: Their raw log-probabilities, largest first.
        status: Each row's `Status`.
        counts: Each row's tally of rounds and drafts.
        cache: The target's cache.
        draft: The drafter's state, or None.
        pace: The draft policy with what each row has learnt, or None. `policy` reads it.
        grammar: The constraints with each row's progress, or None.

    Examples:
        >>> import jax, specjax
        >>> target, options = specjax.testing.toy_model(0), specjax.Options(num_draft=2)
        >>> state = specjax.init(jax.random.key(0), target, target, [[1, 2]], [2], options)
        >>> state.tokens[0, : state.lengths[0]].tolist(), state.done.tolist()
        ([1, 2], [False])
    """

    keys: Key[Array, " batch"]
    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]
    prompt_lengths: Int[Array, " batch"]
    logprobs: Float[Array, "batch capacity"]
    sampling_logprobs: Float[Array, "batch capacity"]
    top_tokens: Int[Array, "batch capacity n"]
    top_logprobs: Float[Array, "batch capacity n"]
    status: Int[Array, " batch"]
    counts: Counts
    cache: PyTree
    draft: PyTree
    pace: DraftPolicy | None = None
    grammar: Constrained | None = None

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each row has ended."""
        return self.status != int(Status.RUNNING)

    @property
    def history(self) -> History:
        """The tokens that the penalties count."""
        return History(self.tokens, self.prompt_lengths, self.lengths)

    @property
    def policy(self) -> DraftPolicy:
        """The draft policy. If `init` was given none, it is the fixed k."""
        return self.pace or DraftPolicy()


def constraint_of(state: State) -> Unconstrained:
    """What the round applies to drafts and logits. Without a constraint, it changes nothing."""
    return state.grammar or Unconstrained()


def rows_of(state: State) -> Rows:
    """What a draft policy is shown of a state."""
    return Rows(state.lengths, ~state.done)


class Info(NamedTuple):
    """What one round added, as `step` returns it.

    Attributes:
        tokens: Each row's new tokens, and then zeros.
        committed: How many of them are new: from 1 to k + 1, or 0 for a row that had ended.
        counts: This round's part of `State.counts`.

    Examples:
        >>> import jax, specjax
        >>> target, options = specjax.testing.toy_model(0), specjax.Options(num_draft=2)
        >>> state = specjax.init(jax.random.key(0), target, target, [[1, 2]], [2], options)
        >>> block = specjax.verify.verifier("block")
        >>> state, info = jax.jit(specjax.step)(target, target, block, options, state)
        >>> info.committed.tolist(), info.counts.accepted.tolist()
        ([3], [2])
    """

    tokens: Int[Array, "batch k+1"]
    committed: Int[Array, " batch"]
    counts: Counts
