"""What the round asks of a drafter, and what it tells one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

TYPICAL_ACCEPTANCE = 0.7
"""What is assumed of drafts about which nothing is known. Small models of one family get it."""


class Span(NamedTuple):
    """Committed tokens that the target has just read, for a drafter to read too.

    Attributes:
        tokens: Their ids.
        positions: Their places in the row. An entry at `PADDING` holds no committed token.
        hidden: The target's hidden states at them, one array for each of the drafter's `layers`.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> positions = jnp.array([[10, 11, specjax.PADDING]])  # the last draft was rejected
        >>> span = specjax.draft.Span(jnp.array([[7, 8, 9]]), positions, hidden=())
        >>> span.tokens[span.positions < specjax.PADDING].tolist()
        [7, 8]
    """

    tokens: Int[Array, "batch tokens"]
    positions: Int[Array, "batch tokens"]
    hidden: tuple[Float[Array, "batch tokens width"], ...]


class Context(NamedTuple):
    """What a drafter is told at the start of a round.

    Attributes:
        tokens: Each row's prompt and output so far.
        lengths: The number of those.
        limits: The most drafts that each row can use. It may be 0 for many rounds, and then more.
        num_draft: The number of slots, k.
        vocab_size: The target's.
        sample: `sample(logits, drafts, slot)` draws each row's token for a slot, under the row's
            options, constraint and noise. It takes logits [batch, any vocabulary] and the drafts
            [batch, k], of which it reads those before the slot. It returns the tokens [batch] and
            the distribution q [batch, vocab_size] that they were drawn from.
        worth: The field behind `should_draft`.
        allowed: `allowed(logits, drafts, slot)` gives the logits with -inf for each token that a
            constraint forbids. `sample` does this itself.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> context = specjax.draft.Context(
        ...     tokens=jnp.array([[1, 2, 3, 1, 2, 0]]), lengths=jnp.array([5]),
        ...     limits=jnp.array([2]), num_draft=2, vocab_size=4, sample=None,
        ... )
        >>> specjax.draft.Lookup().propose((), context)[0].tokens.tolist()
        [[3, 1]]
    """

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]
    limits: Int[Array, " batch"]
    num_draft: int
    vocab_size: int
    sample: Callable[[Array, Array, Array], tuple[Array, Array]]
    worth: Callable[[Array, Array, Array], Array] = lambda confidence, slot, able: able
    allowed: Callable[[Array, Array, Array], Array] = lambda logits, drafts, slot: logits

    def should_draft(
        self, confidence: Float[Array, "batch k"], slot: Int[Array, ""], able: Bool[Array, " batch"]
    ) -> Bool[Array, " batch"]:
        """Asks the draft policy whether one more step of a model would pay.

        Args:
            confidence: That of the drafts before `slot`.
            slot: The slot to be drafted, from 0.
            able: The rows that could go on.

        Returns:
            The rows that should.
        """
        return self.worth(confidence, slot, able)


class FixedSteps(Context):
    """A GPU's context. A drafter takes every step, since ending early makes the host wait."""


class Unrolled(FixedSteps):
    """The context of a round that is meant to be one CUDA graph, which any loop would cut."""


class Proposal(NamedTuple):
    """A drafter's tokens for one round.

    Attributes:
        tokens: The drafts.
        probs: The distribution q that each was really drawn from, which is one-hot if it was not
            chosen by chance. The output is exact only if this is true.
        counts: How many of each row's slots hold a draft.
        confidence: Optional, for the draft policy: a guess at each draft's chance of being
            accepted, made before the draft was drawn.
        free: Optional, for the draft policy: the rows whose drafts took no pass of a model.

    Examples:
        >>> import jax, jax.numpy as jnp, specjax
        >>> tokens = jnp.array([[3, 1]])
        >>> certain = specjax.draft.Proposal(tokens, jax.nn.one_hot(tokens, 4), jnp.array([2]))
        >>> certain.hints.costs_nothing.tolist()
        [False]
    """

    tokens: Int[Array, "batch k"]
    probs: Float[Array, "batch k vocab"]
    counts: Int[Array, " batch"]
    confidence: Float[Array, "batch k"] | None = None
    free: Bool[Array, " batch"] | None = None

    @property
    def hints(self) -> "Hints":
        """The two optional fields, with defaults for a drafter that gives none."""
        given = TYPICAL_ACCEPTANCE if self.confidence is None else self.confidence
        confidence = jnp.broadcast_to(jnp.nan_to_num(given).clip(0, 1), self.tokens.shape)
        free = jnp.broadcast_to(False if self.free is None else self.free, self.counts.shape)
        return Hints(confidence.astype(jnp.float32), free)


class Hints(NamedTuple):
    confidence: Float[Array, "batch k"]
    costs_nothing: Bool[Array, " batch"]


@runtime_checkable
class Drafter(Protocol):
    """A pytree that proposes tokens. Each array of its state leads with the batch axis.

    A fault in a drafter only costs speed, as long as its `Proposal` tells the truth about q. Under
    a draft policy, `commit` may be shown a narrower span than was proposed, and `auto` times
    `propose` once on a state that has read no prompt. `specjax.testing.check_drafter` tests one.

    Examples:
        This drafter guesses that the last token comes again.

        >>> from typing import NamedTuple
        >>> import jax, jax.numpy as jnp, specjax
        >>> class Echo(NamedTuple):
        ...     layers = ()
        ...     def init(self, batch, capacity):
        ...         return ()
        ...     def prefill(self, state, span):
        ...         return state
        ...     commit = prefill
        ...     def propose(self, state, context):
        ...         last = jnp.take_along_axis(context.tokens, context.lengths[:, None] - 1, 1)
        ...         tokens = jnp.repeat(last, context.num_draft, 1)
        ...         q = jax.nn.one_hot(tokens, context.vocab_size)
        ...         return specjax.draft.Proposal(tokens, q, context.limits), state
        >>> target = specjax.testing.toy_model(0)
        >>> len(specjax.generate(target, [0], draft=Echo(), num_draft=2, max_new_tokens=8).tokens)
        8
    """

    @property
    def layers(self) -> tuple[int, ...]:
        """The target's hidden states that it reads: 0 is the embedding, i the output of layer i."""

    def init(self, batch: int, capacity: int) -> PyTree:
        """Makes the state of empty rows.

        Args:
            batch: The number of rows.
            capacity: The most tokens that a row can hold.

        Returns:
            A pytree of arrays, or `()` if the drafter needs none.
        """

    def prefill(self, state: PyTree, span: Span) -> PyTree:
        """Reads the next chunk of the prompts.

        A prompt's last token comes with the first round. Under a `PromptCache`, the first chunk
        replaces whatever was read from its start onwards.

        Args:
            state: The drafter's.
            span: The chunk.

        Returns:
            The new state.
        """

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, PyTree]:
        """Drafts up to `context.limits` tokens a row.

        Args:
            state: The drafter's.
            context: The text so far, and the means to sample.

        Returns:
            The drafts, and the new state.
        """

    def commit(self, state: PyTree, span: Span) -> PyTree:
        """Reads the round's committed tokens but the newest.

        Under `tree`, they need not be a prefix of what `propose` returned.

        Args:
            state: As `propose` returned it.
            span: Those tokens.

        Returns:
            The new state.
        """


def check_shapes(proposal: Proposal, context: Context) -> None:
    batch, k, vocab = len(context.lengths), context.num_draft, context.vocab_size
    shapes = proposal.tokens.shape, proposal.probs.shape, proposal.counts.shape
    if shapes != ((batch, k), (batch, k, vocab), (batch,)):
        raise ValueError(f"{batch} rows of {k} drafts over {vocab} tokens cannot be {shapes}.")


def layers_of(drafter: Drafter | None) -> tuple[int, ...]:
    return () if drafter is None else drafter.layers


def accepts_row_views(drafter: Drafter | None) -> bool:
    """Whether its state may hold views into a batch's caches while it reads one row's prompt.

    Such a view does not lead with the batch axis, so only the built-in drafters say that it may.
    """
    return drafter is None or getattr(drafter, "_accepts_row_views", False)


def drafts_at_once(drafter: Drafter | None) -> int | None:
    """For a drafter that makes all its drafts in one pass, the most that it makes."""
    return getattr(drafter, "_drafts_at_once", None)


def tree_proposer(drafter: Drafter) -> Callable[[PyTree, PyTree], PyTree] | None:
    """For a drafter that can branch: its `propose` for a tree, which takes a `TreeContext`."""
    return getattr(drafter, "_propose_tree", None)


def rewinder(drafter: Drafter | None) -> Callable[[PyTree, ArrayLike], PyTree] | None:
    """For a drafter that reads for itself what it was not given: how to keep so many tokens only.

    Such a drafter needs no hidden states. Only a built-in draft model is one.
    """
    return getattr(drafter, "_rewind", None)
