"""What decoding asks of a drafter."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

TYPICAL = 0.7
"""The acceptance that is assumed of drafts about which nothing is known."""

Worth = Callable[[Array, Array, Array], Array]


def always(confidence: Array, slot: Array, able: Array) -> Array:
    return able


class Span(NamedTuple):
    """Committed tokens that the target has just read. Other slots are at `PADDING`."""

    tokens: Int[Array, "batch tokens"]
    positions: Int[Array, "batch tokens"]
    hidden: tuple[Float[Array, "batch tokens width"], ...]
    """The target's hidden states at the drafter's `layers`."""


class Context(NamedTuple):
    """What a drafter is told at the start of a round."""

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]
    limits: Int[Array, " batch"]
    """The most drafts that each row can use. It may be 0 for many rounds, and then more."""
    num_draft: int
    vocab_size: int
    sample: Callable[[Array, Array, Array], tuple[Array, Array]]
    """From logits [batch, any vocab], the drafts [batch, num_draft] and a slot, to tokens [batch]
    and their distribution [batch, vocab_size], under each row's options and noise. Only the drafts
    before the slot are read."""
    worth: Worth = always
    """From the confidence [batch, num_draft] of the drafts before a slot, the slot, and the rows
    that could go on, to those that should. Under "auto" it lets a drafter save a step."""
    allowed: Callable[[Array, Array, Array], Array] = lambda logits, drafts, slot: logits
    """From what `sample` takes, to the logits that a grammar leaves. `sample` applies it too."""


class Unrolled(Context):
    """The context of a round that is meant to be one CUDA graph, which a loop would cut."""


class Proposal(NamedTuple):
    """Up to `num_draft` tokens for each row."""

    tokens: Int[Array, "batch k"]
    probs: Float[Array, "batch k vocab"]
    """The distribution that each token was really drawn from: one-hot if it was not random."""
    counts: Int[Array, " batch"]
    confidence: Float[Array, "batch k"] | None = None
    """For "auto": a guess at each draft's chance of being kept, made before it was drawn."""
    free: Bool[Array, " batch"] | None = None
    """For "auto": the rows whose drafts took no steps of a model."""

    @property
    def hints(self) -> tuple[Float[Array, "batch k"], Bool[Array, " batch"]]:
        """`confidence` and `free`, with defaults for a drafter that gives none."""
        confidence = jnp.nan_to_num(TYPICAL if self.confidence is None else self.confidence)
        free = False if self.free is None else self.free
        confidence = jnp.broadcast_to(confidence.clip(0, 1), self.tokens.shape)
        return confidence.astype(jnp.float32), jnp.broadcast_to(free, self.counts.shape)


@runtime_checkable
class Drafter(Protocol):
    """A pytree that proposes tokens. Each array of its state leads with the batch axis.

    Under "auto", `commit` may be shown fewer drafts than were proposed, in a narrower span, and
    `propose` is timed once on a state that has read no prompt.
    """

    @property
    def layers(self) -> tuple[int, ...]:
        """The target's hidden states that it reads: 0 is the embedding, i the output of layer i."""

    def init(self, batch: int, capacity: int) -> Any:
        """The state of rows that hold nothing. One that needs no state gives `()`, not None."""

    def prefill(self, state: Any, span: Span) -> Any:
        """Reads the next chunk of the prompts. A prompt's last token comes with the first round.

        Under a `PromptCache`, the first chunk replaces whatever was read from its start onwards.
        """

    def propose(self, state: Any, context: Context) -> tuple[Proposal, Any]: ...

    def commit(self, state: Any, span: Span) -> Any:
        """Learns what the round kept: all its committed tokens but the newest."""
