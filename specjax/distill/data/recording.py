"""Keeps the target's hidden states while it writes, which saves a second pass over the text."""

from dataclasses import field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt16

from specjax.decode import State
from specjax.draft import Context, Proposal, Span
from specjax.ops.caches import write_rows
from specjax.pytrees import pytree

Record = UInt16[Array, "batch capacity layers width"]
"""The bits of bfloat16. XLA's CPU backend would widen a whole array of those for each write."""


@pytree
class Recorder:
    """A drafter that proposes nothing, and whose state is all that it has been shown."""

    layers: tuple[int, ...] = field(metadata={"static": True})
    width: int = field(metadata={"static": True})

    _accepts_row_views = True

    def init(self, batch: int, capacity: int) -> Record:
        return jnp.zeros((batch, capacity, len(self.layers), self.width), jnp.uint16)

    def prefill(self, state: Record, span: Span) -> Record:
        bits = jnp.stack(span.hidden, 2).astype(jnp.bfloat16).view(jnp.uint16)
        return write_rows(state, bits, span.positions)

    commit = prefill

    def propose(self, state: Record, context: Context) -> tuple[Proposal, Record]:
        tokens = jnp.zeros((len(state), context.num_draft), jnp.int32)
        return Proposal(
            tokens, jax.nn.one_hot(tokens, context.vocab_size), 0 * context.limits
        ), state


def recorded(state: State, text: np.ndarray) -> np.ndarray:
    """The states at all tokens but the last of a text, which a row has just finished."""
    is_same = (np.array(state.tokens)[:, : len(text)] == text).all(1)
    row = np.flatnonzero(is_same & (np.array(state.lengths) == len(text)))[0]
    return np.array(state.draft[row])[: len(text) - 1].view(jnp.bfloat16)
