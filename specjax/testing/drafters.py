"""The contract of a `Drafter`."""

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
from specjax.testing.decoding import NUM_DRAFT, check_decoding, repetitive_prompt

_ROWS, _ROUNDS, _WIDTH, _BINS = 16, 16, 30, 5
_CAPACITY = _WIDTH + (_ROUNDS + 1) * (NUM_DRAFT + 1)
_OPTIONS = Options(temperature=1.0, max_new_tokens=_CAPACITY, num_draft=NUM_DRAFT)


def check_drafter(drafter: Choice, target: Model, *, verifier: Any = "block") -> None:
    """Checks that a drafter is truthful, keeps its state right, and never changes the output.

    The target should be small and in float32, with a context of 128 or more.
    """
    chosen, verifier = draft.drafter(drafter, target), verify.verifier(verifier)
    if chosen is None or target.context_length < 128:
        raise ValueError("check_drafter takes a drafter, and a target with a context of 128.")
    check_pytrees(drafter=chosen)
    expect_batched(jax.eval_shape(lambda: chosen.init(3, _CAPACITY)), 3, "The drafter's state")
    _check_proposals(target, _Recorder(chosen), verifier)
    check_decoding(target, chosen, verifier)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Recorder:
    """A drafter whose state also holds its last proposal."""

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
def _round(target: Model, drafter: Any, verifier: Any, options: Options, state: State) -> Any:
    state, _ = step(target, drafter, verifier, options, state)
    return state._replace(draft=(state.draft[0], None)), state.draft[1]


def _check_proposals(target: Model, drafter: _Recorder, verifier: verify.Verifier) -> None:
    random = np.random.default_rng(0)
    prompts = [repetitive_prompt(target, _WIDTH, random) for _ in range(_ROWS)]
    tokens = np.pad(np.array(prompts, np.int32), ((0, 0), (0, _CAPACITY - _WIDTH)))
    state = _start(target, drafter, tokens, random.integers(1, _WIDTH, _ROWS, np.int32))
    ranks: list[float] = []
    for turn in range(_ROUNDS):
        if turn == _ROUNDS // 2:
            for _ in range(NUM_DRAFT + 1):  # rounds without drafts must not leave it behind
                plain = replace(_OPTIONS, num_draft=0)
                state, _ = _round(target, drafter, verifier, plain, state)
        fresh = _start(target, drafter, state.tokens, state.lengths)
        _, expected = _round(target, drafter, verifier, _OPTIONS, fresh)
        reseeded = state._replace(keys=jax.random.split(jax.random.key(1), _ROWS))
        _, other = _round(target, drafter, verifier, _OPTIONS, reseeded)
        state, proposal = _round(target, drafter, verifier, _OPTIONS, state)
        proposal, expected, other = jax.device_get((proposal, expected, other))
        _check_fresh(proposal, expected)
        _check_blind(proposal, other)
        ranks += _ranks(proposal, random)
    expect(ranks, "The drafter proposed nothing.")
    fit = p_value((np.array(ranks) * _BINS).astype(int), {(i,): 1 / _BINS for i in range(_BINS)})
    expect(
        fit > LEVEL,
        f"The drafts are not drawn from the probabilities that come with them (p = {fit:.1g}), "
        "which biases the output. Use context.sample, or one-hot rows for drafts that are certain.",
    )


def _check_fresh(found: Proposal, expected: Proposal) -> None:
    drafting = np.asarray(found.counts) > 0
    first, wanted = (np.asarray(proposal.probs)[drafting, 0] for proposal in (found, expected))
    expect(
        np.array_equal(drafting, expected.counts > 0) and np.allclose(first, wanted, atol=1e-3),
        "After some rounds the drafter proposes other tokens than it does when given the same text "
        "as a prompt. Its state misses committed tokens, or keeps rejected ones.",
    )


def _check_blind(one: Proposal, other: Proposal) -> None:
    """Under other noise, a slot that follows the same drafts must be as wanted as it was."""
    differs = np.asarray(one.tokens != other.tokens)
    alike = np.cumsum(differs, -1) - differs == 0
    ours, theirs = (
        np.where(np.arange(NUM_DRAFT) < np.asarray(x.counts)[:, None], x.hints[0], -1)
        for x in (one, other)
    )
    expect(
        np.allclose(ours[alike], theirs[alike], atol=1e-3),
        "Whether a slot is drafted, or its confidence, depends on the token drawn there or later. "
        "That biases the output: decide on a slot before drawing it.",
    )


def _ranks(proposal: Proposal, random: np.random.Generator) -> list[float]:
    """The probability of tokens likelier than each draft, plus a random share of the equally
    likely ones'. For drafts that were drawn as stated, that is uniform."""
    live = np.arange(NUM_DRAFT) < np.asarray(proposal.counts)[:, None]
    probs, tokens = np.asarray(proposal.probs, np.float64)[live], np.asarray(proposal.tokens)[live]
    expect(np.allclose(probs.sum(-1), 1, atol=1e-3), "A draft's probabilities must sum to 1.")
    expect(((tokens >= 0) & (tokens < probs.shape[-1])).all(), "A draft is not in the vocabulary.")
    own = np.take_along_axis(probs, tokens[:, None], -1)
    above, level = (np.where(chosen, probs, 0).sum(-1) for chosen in (probs > own, probs == own))
    return ((above + random.random(len(own)) * level) / probs.sum(-1)).tolist()
