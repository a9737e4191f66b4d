"""Checks that a `Drafter` keeps its contract."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from specjax import draft, verify
from specjax.decode import State, init, step
from specjax.decode.parts import check_pytrees
from specjax.draft import Context, Drafter, Proposal, Span
from specjax.draft.choice import Choice
from specjax.models import Model
from specjax.sampling import Options
from specjax.testing.basics import LEVEL, expect, expect_batched, p_value
from specjax.testing.decoding import NUM_DRAFT, TOLERANCE, check_decoding, repetitive_prompt
from specjax.verify import Verifier

_ROWS, _ROUNDS, _PROMPT_LENGTH, _BINS = 16, 16, 30, 5
"""Up to 1,024 drafts, for a test of their ranks in a few bins. Round choices, not tuned."""
_CAPACITY = _PROMPT_LENGTH + (_ROUNDS + 1) * (NUM_DRAFT + 1)
_MIN_CONTEXT = 128
"""The next power of two above `_CAPACITY`."""
_OPTIONS = Options(temperature=1.0, max_new_tokens=_CAPACITY, num_draft=NUM_DRAFT)


def check_drafter(drafter: Choice, target: Model, *, verifier: Verifier | str = "block") -> None:
    """Checks that a drafter keeps its state correctly and never changes the output.

    It checks that:

    - the drafts are drawn from the probabilities that come with them;
    - whether a slot is drafted does not depend on the token that is drawn there;
    - after some rounds, the drafter proposes what it would for the same text as a prompt;
    - completions under many budgets, stops and penalties agree with plain decoding, and do not
      depend on the other rows of the batch.

    Args:
        drafter: Anything that `specjax.generate` takes as `draft`, other than None.
        target: A small float32 model with a context of 128 tokens or more.
        verifier: The verifier to decode with, or its name.

    Raises:
        AssertionError: If the drafter fails a check. The message says which.
        OptionError: If the drafter is not a pytree of arrays.
        ValueError: If there is no drafter, or the target's context is too short.

    Examples:
        >>> import specjax
        >>> from specjax.testing.table import random_table
        >>> target = random_table(0, vocab=6, context_length=128)  # a tiny stand-in for a model
        >>> specjax.testing.check_drafter("lookup", target)
    """
    chosen, verifier = draft.drafter(drafter, target), verify.verifier(verifier)
    if chosen is None or target.context_length < _MIN_CONTEXT:
        raise ValueError(f"check_drafter takes a drafter, and a target context of {_MIN_CONTEXT}.")
    check_pytrees(drafter=chosen)
    expect_batched(jax.eval_shape(lambda: chosen.init(3, _CAPACITY)), 3, "The drafter's state")
    _check_proposals(target, _Recorder(chosen), verifier)
    check_decoding(target, chosen, verifier)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Recorder:
    """Wraps a drafter so that its state also holds its last proposal."""

    inner: Drafter

    @property
    def layers(self) -> tuple[int, ...]:
        return self.inner.layers

    def init(self, batch: int, capacity: int) -> Any:
        return self.inner.init(batch, capacity), None

    def prefill(self, state: Any, span: Span) -> Any:
        return self.inner.prefill(state[0], span), None

    def propose(self, state: Any, context: Context) -> tuple[Proposal, Any]:
        proposal, state = self.inner.propose(state[0], context)
        return proposal, (state, proposal)

    def commit(self, state: Any, span: Span) -> Any:
        return self.inner.commit(state[0], span), state[1]


@jax.jit
def _start(target: Model, drafter: Drafter, tokens: Array, lengths: Array) -> State:
    return init(jax.random.key(0), target, drafter, tokens, lengths, _OPTIONS, capacity=_CAPACITY)


@jax.jit
def _round(target: Model, drafter: Any, verifier: Verifier, options: Options, state: State) -> Any:
    state, _ = step(target, drafter, verifier, options, state)
    return state._replace(draft=(state.draft[0], None)), state.draft[1]


def _check_proposals(target: Model, drafter: _Recorder, verifier: Verifier) -> None:
    random = np.random.default_rng(0)
    prompts = [repetitive_prompt(target, _PROMPT_LENGTH, random) for _ in range(_ROWS)]
    tokens = np.pad(np.array(prompts, np.int32), ((0, 0), (0, _CAPACITY - _PROMPT_LENGTH)))
    state = _start(target, drafter, tokens, random.integers(1, _PROMPT_LENGTH, _ROWS, np.int32))
    ranks: list[float] = []
    for turn in range(_ROUNDS):
        if turn == _ROUNDS // 2:
            for _ in range(NUM_DRAFT + 1):  # the drafter must keep up through rounds without drafts
                plain = replace(_OPTIONS, num_draft=0)
                state, _ = _round(target, drafter, verifier, plain, state)
        fresh = _start(target, drafter, state.tokens, state.lengths)
        _, expected = _round(target, drafter, verifier, _OPTIONS, fresh)
        reseeded = state._replace(keys=jax.random.split(jax.random.key(1), _ROWS))
        _, other = _round(target, drafter, verifier, _OPTIONS, reseeded)
        state, proposal = _round(target, drafter, verifier, _OPTIONS, state)
        proposal, expected, other = jax.device_get((proposal, expected, other))
        _check_same_as_prefill(proposal, expected)
        _check_no_lookahead(proposal, other)
        ranks += _ranks(proposal, random)
    expect(ranks, "The drafter proposed nothing.")
    fit = p_value((np.array(ranks) * _BINS).astype(int), {(i,): 1 / _BINS for i in range(_BINS)})
    expect(
        fit > LEVEL,
        f"The drafts are not drawn from the probabilities that come with them (p = {fit:.1g}), "
        "which biases the output. Use context.sample, or one-hot rows for drafts that are certain.",
    )


def _check_same_as_prefill(found: Proposal, expected: Proposal) -> None:
    rows = np.asarray(found.counts) > 0
    first, wanted = (np.asarray(proposal.probs)[rows, 0] for proposal in (found, expected))
    expect(
        np.array_equal(rows, expected.counts > 0) and np.allclose(first, wanted, atol=TOLERANCE),
        "After some rounds the drafter proposes other tokens than it does when given the same text "
        "as a prompt. Its state misses committed tokens, or keeps rejected ones.",
    )


def _check_no_lookahead(one: Proposal, other: Proposal) -> None:
    """Compares two proposals from one state under different noise.

    Where the drafts before a slot are the same, the slot must be drafted in both or in neither, and
    with the same confidence.
    """
    differs = np.asarray(one.tokens != other.tokens)
    same_prefix = np.cumsum(differs, -1) - differs == 0
    ours, theirs = (
        np.where(np.arange(NUM_DRAFT) < np.asarray(x.counts)[:, None], x.hints[0], -1)
        for x in (one, other)
    )
    expect(
        np.allclose(ours[same_prefix], theirs[same_prefix], atol=TOLERANCE),
        "Whether a slot is drafted, or its confidence, depends on the token drawn there or later. "
        "That biases the output: decide on a slot before drawing it.",
    )


def _ranks(proposal: Proposal, random: np.random.Generator) -> list[float]:
    """Returns each draft's randomised rank, which is uniform if the drafts were drawn as stated.

    The rank is the total probability of the likelier tokens, plus a random share of the total of
    the tokens that are exactly as likely, the draft included.
    """
    live = np.arange(NUM_DRAFT) < np.asarray(proposal.counts)[:, None]
    probs, tokens = np.asarray(proposal.probs, np.float64)[live], np.asarray(proposal.tokens)[live]
    expect(np.allclose(probs.sum(-1), 1, atol=TOLERANCE), "A draft's probabilities must sum to 1.")
    expect(((tokens >= 0) & (tokens < probs.shape[-1])).all(), "A draft is not in the vocabulary.")
    own = np.take_along_axis(probs, tokens[:, None], -1)
    above, tied = (np.where(chosen, probs, 0).sum(-1) for chosen in (probs > own, probs == own))
    return ((above + random.random(len(own)) * tied) / probs.sum(-1)).tolist()
