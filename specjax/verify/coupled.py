"""An exact verifier under which a seed gives the same text with any drafter, or with none."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.sampling import Keys, Purpose
from specjax.verify.protocol import Evidence, Verdict


@jax.tree_util.register_static
@dataclass(frozen=True)
class Coupled:
    """The drafter and the target sample with the same Gumbel noise.

    With g(x) the noise for a position and a token x, the drafter picks argmax(log q + g) and the
    target picks argmax(log p + g). Drafts are accepted while the two picks are equal, and the
    target's pick comes next. The noise does not depend on the round, so the output is what the
    target would sample alone.

    From Daliri et al. (2024, arXiv 2408.07978).
    """

    exact = True

    def draw(self, keys: Keys, slot: Int[Array, ""], probs: Float[Array, " vocab"]) -> Array:
        """Samples a token with the noise of the slot's position in the text."""
        # With e ~ Exp(1), -log(e) is Gumbel noise, so argmax(p / e) is argmax(log p + g).
        scores = jnp.where(probs > 0, probs / self.waits(keys, slot, len(probs)), -1)
        return scores.argmax().astype(jnp.int32)

    def waits(self, keys: Keys, slot: Int[Array, ""], vocab: int) -> Float[Array, " vocab"]:
        """The noise of the slot's position, as an exponential variable for each token."""
        key = Keys(keys.row, keys.length + slot).key(Purpose.POSITION)
        # With the 23 bits of `random.uniform`, a large vocabulary's rare tokens come too seldom.
        uniform = (jax.random.bits(key, (vocab,), jnp.uint32).astype(jnp.float32) + 0.5) * 2**-32
        return -jnp.log1p(-uniform)

    def __call__(self, keys: Keys, evidence: Evidence) -> Verdict:
        slots = jnp.arange(len(evidence.target_probs), dtype=jnp.int32)
        picks = jax.vmap(self.draw, (None, 0, 0))(keys, slots, evidence.target_probs)
        agree = (picks[:-1] == evidence.draft_tokens) & (slots[:-1] < evidence.num_drafted)
        n = jnp.cumprod(agree).sum(dtype=jnp.int32)
        return Verdict(n, picks[n])
