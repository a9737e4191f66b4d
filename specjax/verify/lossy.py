"""Verifiers that accept a draft which is merely good enough. The output's distribution changes.

A rule is a probability c(x) of accepting the draft x. With q the drafter's distribution and p the
target's, a slot gives::

    a(x) = q(x) c(x)                        x is drafted and accepted
    r(x) = max(p(x) - a(x), 0), normalised  the replacement for the first draft that fails
    a(x) + (1 - sum(a)) r(x)                the slot's token

At temperature 0, p is a point mass, by which no other token could be good enough. So there c(x) is
computed from the softmax at temperature 1, and the replacement is still the argmax.
"""

import abc
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, Float, Int

from specjax.pytrees import pytree, register_distinct
from specjax.sampling import Keys, Purpose, draw
from specjax.verify.protocol import Evidence, Verdict

Probs = Float[Array, "k+1 vocab"]


class Lossy(abc.ABC):
    """The base of the lossy verifiers. A subclass only defines c(x)."""

    exact = False

    @abc.abstractmethod
    def accept_prob(self, p: Probs, q: Probs, evidence: Evidence) -> Array:
        """Returns c(x) for every slot and token. `p` is a softmax even at temperature 0."""

    def draw(self, keys: Keys, slot: Int[Array, ""], probs: Float[Array, " vocab"]) -> Array:
        return draw(keys.key(Purpose.DRAFT, slot), probs)

    def __call__(self, keys: Keys, evidence: Evidence) -> Verdict:
        test_key, draw_key = jax.random.split(keys.key(Purpose.VERIFY))
        x, p, (q, a) = evidence.draft_tokens, evidence.target_probs, self._q_and_a(evidence)
        slots = jnp.arange(len(x))
        passed = jax.random.uniform(test_key, x.shape) * q[slots, x] < a[slots, x]  # u < c(x)
        n = jnp.cumprod(passed).sum(dtype=jnp.int32)
        return Verdict(n, draw(draw_key, _residual(p[n], a[n])))

    def emitted(self, evidence: Evidence) -> Probs:
        """Returns the distribution of each slot's token, given that the drafts before it passed."""
        _, a = self._q_and_a(evidence)
        rejected = jnp.maximum(1 - a.sum(-1, keepdims=True), 0)
        return a + rejected * _residual(evidence.target_probs, a)

    def _q_and_a(self, evidence: Evidence) -> tuple[Probs, Probs]:
        """Returns q(x) and a(x) for every slot. Both are zero in a slot that holds no draft."""
        q, logits = jnp.pad(evidence.draft_probs, ((0, 1), (0, 0))), evidence.target_logits
        p = jnp.where(evidence.greedy, jax.nn.softmax(logits), evidence.target_probs)
        return q, jnp.where(p > 0, q * self.accept_prob(p, q, evidence), 0)


def _residual(p: Array, a: Array) -> Array:
    left = jnp.maximum(p - a, 0)
    mass = left.sum(-1, keepdims=True)
    return jnp.where(mass > 0, left / mass, p)


@pytree
class TopK(Lossy):
    """c(x) = 1 if x is among the target's k likeliest tokens.

    The lower id wins a tie, as it does in greedy decoding.
    """

    k: int = field(metadata={"static": True})

    def accept_prob(self, p: Probs, q: Probs, evidence: Evidence) -> Array:
        logits = evidence.target_logits
        # `top_k` ranks -0.0 below 0.0, but `argmax` treats them as a tie.
        _, top = jax.lax.top_k(jnp.where(logits == 0, 0, logits), min(self.k, p.shape[-1]))
        return jnp.put_along_axis(jnp.zeros_like(p), top, 1, -1, inplace=False)


@register_distinct
@dataclass(frozen=True)
class Lenience(Lossy):
    """c(x) = min(1, p(x) / (L q(x))), where L is `factor`.

    No token is then sampled more often than p(x) / L. At temperature 0, c(x) = 1 if
    p(x) >= L max(p). From Leviathan et al. (2023, arXiv 2211.17192), section A.5.
    """

    factor: float

    def accept_prob(self, p: Probs, q: Probs, evidence: Evidence) -> Array:
        sampled = jnp.where(p < self.factor * q, p / (self.factor * q), 1)
        return jnp.where(evidence.greedy, p >= self.factor * p.max(-1, keepdims=True), sampled)


@register_distinct
@dataclass(frozen=True)
class Gap(Lossy):
    """c(x) = 1 if log p(x) >= log max(p) - D, where D is `nats`."""

    nats: float

    def accept_prob(self, p: Probs, q: Probs, evidence: Evidence) -> Array:
        return p >= jnp.exp(-self.nats) * p.max(-1, keepdims=True)


@register_distinct
@dataclass(frozen=True)
class Typical(Lossy):
    """c(x) = 1 if p(x) > min(E, sqrt(E) exp(-H(p))), where E is `epsilon` and H is the entropy.

    The threshold is lower where the target is less certain.
    """

    epsilon: float

    def accept_prob(self, p: Probs, q: Probs, evidence: Evidence) -> Array:
        entropy = entr(p).sum(-1, keepdims=True)
        return p > jnp.minimum(self.epsilon, jnp.sqrt(self.epsilon) * jnp.exp(-entropy))
