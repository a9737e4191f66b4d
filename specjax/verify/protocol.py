"""What decoding asks of a verifier. All of it is for one row; the round maps it over the batch."""

from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling import Keys


class Evidence(NamedTuple):
    """A draft of k tokens and both models' view of it. Slots from `num_drafted` on are empty."""

    draft_tokens: Int[Array, " k"]
    num_drafted: Int[Array, ""]
    draft_probs: Float[Array, "k vocab"]
    """The distribution that each token was really drawn from; all zeros where there is none."""
    target_probs: Float[Array, "k+1 vocab"]
    target_logits: Float[Array, "k+1 vocab"]
    """After the grammar, bias, penalties and minimum length, but before temperature. For a
    verifier that is not exact, they are also -inf where the filters forbid a token."""
    greedy: Bool[Array, ""]
    """Whether the temperature is 0."""

    @property
    def overlaps(self) -> Float[Array, " k"]:
        """Each draft's sum of min(p, q)."""
        return jnp.minimum(self.draft_probs, self.target_probs[..., :-1, :]).sum(-1)


class Verdict(NamedTuple):
    """Keep the first `num_accepted` drafts, and put `next_token` after them."""

    num_accepted: Int[Array, ""]
    next_token: Int[Array, ""]


@runtime_checkable
class Verifier(Protocol):
    """A pytree that judges a draft.

    One that is not exact may also have `emitted(evidence)`, the distribution [k + 1, vocab] of each
    slot's token. The statistics then give its distance from the target's.
    """

    @property
    def exact(self) -> bool:
        """Whether the output has the target's distribution."""

    def draw(self, keys: Keys, slot: Int[Array, ""], probs: Float[Array, " vocab"]) -> Array:
        """Draws the drafter's token for a slot, so that a verifier can share its noise."""

    def __call__(self, keys: Keys, evidence: Evidence) -> Verdict: ...
