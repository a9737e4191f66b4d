"""A verifier under which the text of a seed does not depend on the drafter."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.sampling import Keys, Purpose
from specjax.verify.protocol import Evidence, Verdict


@jax.tree_util.register_static
@dataclass(frozen=True)
class Coupled:
    """Draft and target pick by the same Gumbel noise, and a draft is kept if they pick alike.

    From Daliri et al. (2024). The noise belongs to a position and a token, so what the target
    picks is what it would pick alone.
    """

    exact = True

    def draw(self, keys: Keys, slot: Int[Array, ""], probs: Float[Array, " vocab"]) -> Array:
        key = Keys(keys.row, keys.length + slot).key(Purpose.POSITION)
        # All 32 bits: the 23 of `random.uniform` would starve a large vocabulary's rare tokens.
        uniform = (jax.random.bits(key, probs.shape, jnp.uint32).astype(jnp.float32) + 0.5) * 2**-32
        # The largest p / Exp(1) is the largest log p + Gumbel.
        return jnp.where(probs > 0, probs / -jnp.log1p(-uniform), -1).argmax().astype(jnp.int32)

    def __call__(self, keys: Keys, evidence: Evidence) -> Verdict:
        slots = jnp.arange(len(evidence.target_probs), dtype=jnp.int32)
        picks = jax.vmap(self.draw, (None, 0, 0))(keys, slots, evidence.target_probs)
        alike = (picks[:-1] == evidence.draft_tokens) & (slots[:-1] < evidence.num_drafted)
        n = jnp.cumprod(alike).sum(dtype=jnp.int32)
        return Verdict(n, picks[n])
