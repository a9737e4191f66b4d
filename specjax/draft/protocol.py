"""What decoding asks of a drafter."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, Float, Int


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


class Proposal(NamedTuple):
    """Up to `num_draft` tokens for each row."""

    tokens: Int[Array, "batch k"]
    probs: Float[Array, "batch k vocab"]
    """The distribution that each token was really drawn from: one-hot if it was not random."""
    counts: Int[Array, " batch"]


@runtime_checkable
class Drafter(Protocol):
    """A pytree that proposes tokens. Each array of its state leads with the batch axis."""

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
