"""Drafts that cost no model: what followed the same tokens earlier in the row."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.draft.protocol import Context, Drafter, Proposal, Span
from specjax.errors import OptionError
from specjax.sampling.values import is_whole

_LONGEST = 32
"""Matches longer than this tie."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lookup:
    """Finds the longest suffix of a row that occurs earlier in it, and proposes what came next.

    Of equal matches it takes the latest. One shorter than `min_match` gives no draft.
    """

    min_match: int = 2

    def check(self) -> None:
        size = self.min_match
        if not isinstance(size, jax.Array) and not (is_whole(size) and 1 <= size <= _LONGEST):
            raise OptionError(f"min_match must be from 1 to {_LONGEST}, not {size!r}.")

    @property
    def layers(self) -> tuple[int, ...]:
        return ()

    def init(self, batch: int, capacity: int) -> tuple[()]:
        return ()

    def prefill(self, state: tuple[()], span: Span) -> tuple[()]:
        return state

    def propose(self, state: tuple[()], context: Context) -> tuple[Proposal, tuple[()]]:
        matched, after = jax.vmap(_match)(context.tokens, context.lengths)
        # A copy that reaches the end of the row goes on into its own draft.
        period = jnp.maximum(context.lengths - after, 1)
        slots = jnp.arange(context.num_draft, dtype=jnp.int32)[None]
        tokens = jnp.take_along_axis(context.tokens, after[:, None] + slots % period[:, None], 1)
        counts = jnp.where(matched >= self.min_match, context.limits, 0)
        # Each draft that is kept makes the match longer, and a longer match more often goes on.
        confidence = 0.95 * (matched[:, None] + slots) / (matched[:, None] + slots + 2)
        probs, free = jax.nn.one_hot(tokens, context.vocab_size), jnp.ones(len(tokens), bool)
        return Proposal(tokens, probs, counts, confidence, free), state

    def commit(self, state: tuple[()], span: Span) -> tuple[()]:
        return state


def _match(tokens: Int[Array, " capacity"], length: Int[Array, ""]) -> tuple[Array, Array]:
    """The length of the best match, and the position after it."""
    ends, back = jnp.arange(len(tokens), dtype=jnp.int32), jnp.arange(_LONGEST, dtype=jnp.int32)
    at = ends[None] - back[:, None]
    same = tokens.take(at, mode="clip") == tokens.take(length - 1 - back, mode="clip")[:, None]
    runs = jnp.where(same & (at >= 0), _LONGEST, back[:, None]).min(0)
    runs = jnp.where(ends < length - 1, runs, 0)
    return runs.max(), jnp.where((runs == runs.max()) & (runs > 0), ends + 1, 0).max()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WithLookup:
    """Looks up the drafts of rows that have a long match, and asks another drafter for the rest."""

    other: Drafter
    lookup: Lookup = field(default_factory=lambda: Lookup(min_match=4))

    @property
    def layers(self) -> tuple[int, ...]:
        return self.other.layers

    def init(self, batch: int, capacity: int) -> Any:
        return self.other.init(batch, capacity)

    def prefill(self, state: Any, span: Span) -> Any:
        return self.other.prefill(state, span)

    def propose(self, state: Any, context: Context) -> tuple[Proposal, Any]:
        copied, _ = self.lookup.propose((), context)
        found = copied.counts > 0
        rest = context._replace(limits=jnp.where(found, 0, context.limits))
        drafted, state = self.other.propose(state, rest)
        drafted = Proposal(drafted.tokens, drafted.probs, drafted.counts, *drafted.hints)
        return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(found, a, b), copied, drafted), state

    def commit(self, state: Any, span: Span) -> Any:
        return self.other.commit(state, span)
