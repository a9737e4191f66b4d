"""Drafts that cost no model: what followed the same tokens earlier in the row."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from specjax.draft.growth import TreeContext, propose_tree
from specjax.draft.protocol import (
    Context,
    Drafter,
    Proposal,
    Span,
    accepts_row_views,
    drafts_at_once,
    rewinder,
)
from specjax.draft.tree import Tree
from specjax.errors import OptionError
from specjax.ops.caches import read_rows
from specjax.pytrees import pytree
from specjax.sampling.values import is_whole

_LONGEST = 32
"""Matches are compared up to this length. By then a longer one says little more."""
_BEST_CHANCE, _HALFWAY = 0.95, 2
"""A rough curve: a draft after a match of n tokens is given the chance 0.95 n / (n + 2). `auto`
calibrates it as it goes."""
_MOST_MEMORY = 2**20
"""Each round compares every row with the whole memory, so more would take longer than it saves."""
SEPARATOR = -1
"""It stands between the texts in a memory, and matches no token."""
_WITH_MODEL = 4
"""Beside a draft model, a match must be this long to be likelier than the model's own draft."""
_CONTINUATIONS = 8
"""The matches that a tree is made from. Shorter and earlier ones would add little."""


class _Copies(NamedTuple):
    tokens: Int[Array, "batch n k"]
    counts: Int[Array, "batch n"]
    confidence: Float[Array, "batch n k"]


@pytree
class Lookup:
    """A drafter that needs no model: prompt lookup decoding.

    It finds the longest suffix of a row that also occurs earlier in it, and proposes the tokens
    that came next there. Of equally long matches it takes the latest.

    Attributes:
        min_match: A shorter match gives no draft. It is from 1 to 32.
        memory: Other texts that it searches before the row's own, as `shared` sets up.

    Examples:
        >>> import specjax
        >>> target, lookup = specjax.testing.toy_model(0), specjax.draft.Lookup(min_match=1)
        >>> out = specjax.generate(target, [0], draft=lookup, num_draft=2, max_new_tokens=32)
        >>> out.stats.accepted > 0  # greedy text from so small a model soon repeats itself
        True
    """

    min_match: int = 2
    memory: Int[Array | np.ndarray, " size"] | None = field(default=None, repr=False)

    _accepts_row_views = True

    @classmethod
    def shared(cls, tokens: int = 8192, min_match: int = 2) -> "Lookup":
        """Lookup that also copies from the other answers of a batch or an engine.

        The output still has the target's distribution. But which sample a seed gives then depends
        on those answers, unless the verifier is "coupled".

        Args:
            tokens: How many of the latest tokens of those answers are searched.
            min_match: A shorter match gives no draft.

        Returns:
            A drafter whose memory `generate_batch` and `Engine` keep filled.

        Raises:
            OptionError: If `tokens` is out of range.
        """
        if not (is_whole(tokens) and 1 <= tokens <= _MOST_MEMORY):
            raise OptionError(f"tokens must be from 1 to {_MOST_MEMORY}, not {tokens!r:.80}.")
        return cls(min_match, jnp.full(tokens, SEPARATOR, jnp.int32))

    def check(self) -> None:
        """Raises `OptionError` if `min_match` is out of range."""
        size = self.min_match
        if not isinstance(size, jax.Array) and not (is_whole(size) and 1 <= size <= _LONGEST):
            raise OptionError(f"min_match must be from 1 to {_LONGEST}, not {size!r}.")

    @property
    def layers(self) -> tuple[int, ...]:
        """It reads none of the target's hidden states."""
        return ()

    def init(self, batch: int, capacity: int) -> tuple[()]:
        """It has no state, since the context holds the tokens."""
        return ()

    def prefill(self, state: tuple[()], span: Span) -> tuple[()]:
        """Does nothing."""
        return state

    def propose(self, state: tuple[()], context: Context) -> tuple[Proposal, tuple[()]]:
        """Copies what followed each row's best match, as drafts that are certain."""
        text, ends = self._text(context)
        runs, after = jax.vmap(_runs)(text, ends), jnp.arange(1, text.shape[1] + 1, dtype=jnp.int32)
        matched = runs.max(-1, keepdims=True)
        after = jnp.where((runs == matched) & (runs > 0), after[None], 0).max(-1, keepdims=True)
        copies = self._copies(context, matched, after)
        tokens, counts, confidence = (x[:, 0] for x in copies)
        probs = jax.nn.one_hot(tokens, context.vocab_size)
        return Proposal(tokens, probs, counts, confidence, free=jnp.ones(len(tokens), bool)), state

    def _propose_tree(self, state: tuple[()], context: TreeContext) -> tuple[Tree, tuple[()]]:
        """Copies what followed several matches. One that is a token longer has twice the weight."""
        chain = context.chain
        runs = jax.vmap(_runs)(*self._text(chain))
        lateness = jnp.linspace(0, 0.5, runs.shape[1], dtype=jnp.float32)[None]
        _, found = lax.top_k(runs + lateness, min(_CONTINUATIONS, context.size, runs.shape[1]))
        matched = jnp.take_along_axis(runs, found, 1)
        tokens, counts, confidence = self._copies(chain, matched, found + 1)
        shares = jax.nn.softmax(jnp.log(2) * matched, where=counts > 0)
        chances = jnp.where(
            jnp.arange(chain.num_draft)[None, None] < counts[..., None], confidence, 0
        )
        copies = Tree.along(tokens, chances.at[..., 0].multiply(shares).astype(jnp.float32))
        return Tree.root(len(runs), chain.num_draft).merged(copies, context.size), state

    def _text(self, context: Context) -> tuple[Array, Array]:
        """What each row searches, and where that ends."""
        if self.memory is None:
            return context.tokens, context.lengths
        before = jnp.broadcast_to(self.memory, (len(context.tokens), len(self.memory)))
        return jnp.hstack([before, context.tokens]), context.lengths + len(self.memory)

    def _copies(
        self, context: Context, matched: Int[Array, "batch n"], after: Int[Array, "batch n"]
    ) -> _Copies:
        """From the length of each match, and the position after it."""
        text, ends = self._text(context)
        # A copy that reaches the end of the row goes on into its own draft.
        period = jnp.maximum(ends[:, None] - after, 1)
        slots = jnp.arange(context.num_draft, dtype=jnp.int32)[None, None]
        tokens = read_rows(text, after[..., None] + slots % period[..., None])
        counts = jnp.where(matched >= self.min_match, context.limits[:, None], 0)
        if self.memory is not None:  # a copy ends where its text does
            within = jnp.cumprod(tokens != SEPARATOR, -1).sum(-1, dtype=jnp.int32)
            tokens, counts = tokens.clip(0), jnp.minimum(counts, within)
        # Each draft that is kept makes the match longer, and a longer match more often goes on.
        lengths = matched[..., None] + slots
        return _Copies(tokens, counts, _BEST_CHANCE * lengths / (lengths + _HALFWAY))

    def commit(self, state: tuple[()], span: Span) -> tuple[()]:
        """Does nothing."""
        return state


def memory_size(drafter: Drafter | None) -> int:
    """How many tokens of other texts a drafter's lookup searches."""
    memories = [part.memory for part in jax.tree.leaves(drafter, _recalls) if _recalls(part)]
    return len(memories[0]) if memories else 0


def with_memory(drafter: Drafter | None, memory: np.ndarray) -> Drafter | None:
    def fill(part: PyTree) -> PyTree:
        return replace(part, memory=memory) if _recalls(part) else part

    return jax.tree.map(fill, drafter, is_leaf=_recalls)


def _recalls(part: object) -> bool:
    return isinstance(part, Lookup) and part.memory is not None


def _runs(tokens: Int[Array, " capacity"], length: Int[Array, ""]) -> Int[Array, " capacity"]:
    """The length of the match that ends at each position."""
    ends = jnp.arange(len(tokens), dtype=jnp.int32)
    padded = jnp.pad(tokens, (_LONGEST, 0), constant_values=SEPARATOR)
    suffix = lax.dynamic_slice_in_dim(padded, length, _LONGEST)
    runs = jnp.full_like(ends, _LONGEST)
    # Slices fuse into one vectorised pass over the row, where a gather would not.
    for back in reversed(range(_LONGEST)):
        earlier = padded[_LONGEST - back : len(padded) - back]
        runs = jnp.where((earlier == suffix[_LONGEST - 1 - back]) & (earlier >= 0), runs, back)
    return jnp.where((ends < length - 1) & (jnp.roll(tokens, -1) != SEPARATOR), runs, 0)


@pytree
class WithLookup:
    """Looks up the drafts of rows that have a long match, and asks another drafter for the rest."""

    other: Drafter
    lookup: Lookup = Lookup(_WITH_MODEL)

    @property
    def _accepts_row_views(self) -> bool:
        return accepts_row_views(self.other)

    @property
    def _drafts_at_once(self) -> int | None:
        return drafts_at_once(self.other)

    @property
    def _rewind(self) -> Callable[..., PyTree] | None:
        return rewinder(self.other)

    @property
    def layers(self) -> tuple[int, ...]:
        return self.other.layers

    def init(self, batch: int, capacity: int) -> PyTree:
        return self.other.init(batch, capacity)

    def prefill(self, state: PyTree, span: Span) -> PyTree:
        return self.other.prefill(state, span)

    def propose(self, state: PyTree, context: Context) -> tuple[Proposal, PyTree]:
        copied, _ = self.lookup.propose((), context)
        found = copied.counts > 0
        rest = context._replace(limits=jnp.where(found, 0, context.limits))
        drafted, state = self.other.propose(state, rest)
        drafted = Proposal(drafted.tokens, drafted.probs, drafted.counts, *drafted.hints)
        return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(found, a, b), copied, drafted), state

    def _propose_tree(self, state: PyTree, context: TreeContext) -> tuple[Tree, PyTree]:
        """A tree has room for the drafts of both."""
        drafted, state = propose_tree(self.other, state, context)
        return drafted.merged(propose_tree(self.lookup, (), context)[0], context.size), state

    def commit(self, state: PyTree, span: Span) -> PyTree:
        return self.other.commit(state, span)
