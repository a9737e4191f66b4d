"""Verifiers that keep a draft which is merely good enough. Their output is not the target's.

Each is a chance c(x) of keeping the draft x, so x is drafted and kept with probability
a(x) = q(x) c(x). The first draft that fails is replaced from max(p - a, 0). A greedy p is a point
mass that could call nothing good enough, so there a rule judges by the softmax at temperature 1.
"""

import abc
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Float, Int

from specjax.pytrees import register_distinct
from specjax.sampling import Keys, Purpose, draw
from specjax.verify.protocol import Evidence, Verdict

Slots = Float[Array, "k+1 vocab"]


class Lossy(abc.ABC):
    """What the rules share."""

    exact = False

    @abc.abstractmethod
    def chance(self, p: Slots, q: Slots, evidence: Evidence) -> Array:
        """c(x) for every token, given the distribution to judge by."""

    def draw(self, keys: Keys, slot: Int[Array, ""], probs: Float[Array, " vocab"]) -> Array:
        return draw(keys.key(Purpose.DRAFT, slot), probs)

    def __call__(self, keys: Keys, evidence: Evidence) -> Verdict:
        test_key, draw_key = jax.random.split(keys.key(Purpose.VERIFY))
        tokens, p, (q, a) = evidence.draft_tokens, evidence.target_probs, self._kept(evidence)
        drafts = jnp.arange(len(tokens)), tokens
        passed = jax.random.uniform(test_key, tokens.shape) * q[drafts] < a[drafts]
        n = jnp.cumprod(passed).sum(dtype=jnp.int32)
        return Verdict(n, draw(draw_key, _residual(p[n], a[n])))

    def emitted(self, evidence: Evidence) -> Slots:
        """The distribution of each slot's token, once the drafts before it are kept."""
        _, a = self._kept(evidence)
        rejected = jnp.maximum(1 - a.sum(-1, keepdims=True), 0)
        return a + rejected * _residual(evidence.target_probs, a)

    def _kept(self, evidence: Evidence) -> tuple[Slots, Slots]:
        """q and a. Both are zero in a slot that has no draft."""
        q, logits = jnp.pad(evidence.draft_probs, ((0, 1), (0, 0))), evidence.target_logits
        p = jnp.where(evidence.greedy, jax.nn.softmax(logits), evidence.target_probs)
        return q, jnp.where(p > 0, q * self.chance(p, q, evidence), 0)


def _residual(p: Array, a: Array) -> Array:
    left = jnp.maximum(p - a, 0)
    mass = left.sum(-1, keepdims=True)
    return jnp.where(mass > 0, left / mass, p)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TopK(Lossy):
    """Keeps one of the target's k likeliest tokens. The lower id wins a tie, as when greedy."""

    k: int = field(metadata={"static": True})

    def chance(self, p: Slots, q: Slots, evidence: Evidence) -> Array:
        logits = evidence.target_logits
        # `top_k` puts -0 below 0.
        _, top = jax.lax.top_k(jnp.where(logits == 0, 0, logits), min(self.k, p.shape[-1]))
        return jnp.put_along_axis(jnp.zeros_like(p), top, 1, -1, inplace=False)


@register_distinct
@dataclass(frozen=True)
class Lenience(Lossy):
    """Keeps a draft with probability min(1, p / (L q)), or when greedy if p >= L max(p).

    No token is sampled more often than p / L. From Leviathan et al. (2023), section A.5.
    """

    factor: Any

    def chance(self, p: Slots, q: Slots, evidence: Evidence) -> Array:
        sampled = jnp.where(p < self.factor * q, p / (self.factor * q), 1)
        return jnp.where(evidence.greedy, p >= self.factor * p.max(-1, keepdims=True), sampled)


@register_distinct
@dataclass(frozen=True)
class Gap(Lossy):
    """Keeps a draft whose log-probability is within some nats of the best."""

    nats: Any

    def chance(self, p: Slots, q: Slots, evidence: Evidence) -> Array:
        return p >= jnp.exp(-self.nats) * p.max(-1, keepdims=True)


@register_distinct
@dataclass(frozen=True)
class Typical(Lossy):
    """Keeps a draft with p > min(E, sqrt(E) exp(-entropy)), which asks less of a flatter p."""

    epsilon: Any

    def chance(self, p: Slots, q: Slots, evidence: Evidence) -> Array:
        entropy = entr(p).sum(-1, keepdims=True)
        return p > jnp.minimum(self.epsilon, jnp.sqrt(self.epsilon) * jnp.exp(-entropy))
