"""The interface of a verifier.

A verifier sees one row, and the round maps it over the batch with `jax.vmap`.
"""

from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling import Keys


class Evidence(NamedTuple):
    """What a verifier judges: one row's drafts, and both models' distributions in each slot.

    Attributes:
        draft_tokens: The drafts, as [k]. The slots from `num_drafted` on hold no draft.
        num_drafted: How many drafts there are, from 0 to k.
        draft_probs: The distribution q that each draft was really drawn from, as [k, vocab]. It is
            all zeros in a slot that holds no draft.
        target_probs: The distribution p that the target samples from under the row's options, in
            each slot and after the last, as [k + 1, vocab]. It is one-hot at temperature 0.
        target_logits: The target's logits after the grammar, the bias, the penalties and the
            minimum length, but before the temperature, as [k + 1, vocab]. For a verifier that is
            not exact, they are also -inf at the tokens that top-k, top-p or min-p removes.
        greedy: Whether the row's temperature is 0.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> p = jnp.array([[0.5, 0.5], [0.9, 0.1]])
        >>> evidence = specjax.verify.Evidence(
        ...     draft_tokens=jnp.array([0]),
        ...     num_drafted=jnp.array(1),
        ...     draft_probs=jnp.array([[0.75, 0.25]]),
        ...     target_probs=p,
        ...     target_logits=jnp.log(p),
        ...     greedy=jnp.array(False),
        ... )
        >>> evidence.overlaps.tolist()
        [0.75]
    """

    draft_tokens: Int[Array, " k"]
    num_drafted: Int[Array, ""]
    draft_probs: Float[Array, "k vocab"]
    target_probs: Float[Array, "k+1 vocab"]
    target_logits: Float[Array, "k+1 vocab"]
    greedy: Bool[Array, ""]

    @property
    def overlaps(self) -> Float[Array, " k"]:
        """sum(min(p, q)) in each slot: the probability that `rejection` accepts a draft there."""
        return jnp.minimum(self.draft_probs, self.target_probs[..., :-1, :]).sum(-1)


class Verdict(NamedTuple):
    """A verifier's decision. The round commits the accepted drafts, and then one more token.

    Attributes:
        num_accepted: How many drafts are accepted, counted from the first.
        next_token: The token that follows them. It replaces the first rejected draft, or is a
            bonus if all were accepted.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> drafts = [7, 8, 9]
        >>> verdict = specjax.verify.Verdict(num_accepted=jnp.array(2), next_token=jnp.array(4))
        >>> [*drafts[: verdict.num_accepted], int(verdict.next_token)]
        [7, 8, 4]
    """

    num_accepted: Int[Array, ""]
    next_token: Int[Array, ""]


@runtime_checkable
class Verifier(Protocol):
    """A pytree that decides which drafts to accept, and which token follows them.

    `Rule` makes a verifier from a plain function. Implement this protocol when you need the logits,
    or need to control how drafts are drawn. `specjax.testing.check_verifier` tests the result.

    A verifier that is not exact may also have a method `emitted(evidence)`, which returns the
    distribution of each slot's token as [k + 1, vocab]. The statistics then report its distance
    from the target's distribution.

    Examples:
        This verifier rejects every draft, which is exact but gains nothing.

        >>> import jax, jax.numpy as jnp, specjax
        >>> @jax.tree_util.register_static
        ... class RejectAll:
        ...     exact = True
        ...     def draw(self, keys, slot, probs):
        ...         return specjax.verify.verifier("block").draw(keys, slot, probs)
        ...     def __call__(self, keys, evidence):
        ...         token = self.draw(keys, len(evidence.draft_tokens), evidence.target_probs[0])
        ...         return specjax.verify.Verdict(jnp.int32(0), token)
        >>> isinstance(RejectAll(), specjax.verify.Verifier)
        True
    """

    @property
    def exact(self) -> bool:
        """Whether the output has the target's distribution."""

    def draw(self, keys: Keys, slot: Int[Array, ""], probs: Float[Array, " vocab"]) -> Array:
        """Draws a draft. The verifier does this so that it can share the drafter's noise.

        Args:
            keys: The row's random keys for this round.
            slot: The draft's position in the round, from 0.
            probs: The drafter's distribution in that slot, as [vocab].

        Returns:
            A token id that is distributed as `probs`.
        """

    def __call__(self, keys: Keys, evidence: Evidence) -> Verdict:
        """Judges one row's drafts.

        Args:
            keys: The same keys that `draw` was given in this round.
            evidence: The drafts, and both models' distributions.

        Returns:
            How many drafts are accepted, and the token that follows them.
        """
