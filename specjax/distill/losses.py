"""How far a draft's distribution q is from the target's p, at each position.

Each loss takes log p and log q over the last axis. A token outside a trimmed vocabulary has
log q = -inf. The divergences then compare q with p renormalised over the kept tokens, and count in
proportion to the mass that those hold; `acceptance` stays that of the whole p.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

LogProbs = Float[Array, "*positions outcomes"]
Values = Float[Array, "*positions"]

__all__ = [
    "acceptance",
    "forward_kl",
    "hybrid",
    "jensen_shannon",
    "log_acceptance",
    "reverse_kl",
    "total_variation",
]


def acceptance(log_p: LogProbs, log_q: LogProbs) -> Values:
    """alpha: the chance that a token drawn from q is kept.

    >>> acceptance(jnp.log(jnp.array([0.6, 0.4])), jnp.log(jnp.array([0.85, 0.15]))).round(2)
    Array(0.75, dtype=float32)
    """
    return jnp.exp(jnp.minimum(log_p, log_q)).sum(-1)


def forward_kl(log_p: LogProbs, log_q: LogProbs) -> Values:
    """KL(p, q): q must cover all of p."""
    log_p, mass = _over_kept(log_p, log_q)
    return mass * _kl(log_p, log_q)


def reverse_kl(log_p: LogProbs, log_q: LogProbs) -> Values:
    """KL(q, p): q must stay where p is."""
    log_p, mass = _over_kept(log_p, log_q)
    return mass * _kl(log_q, log_p)


def jensen_shannon(log_p: LogProbs, log_q: LogProbs) -> Values:
    """The mean KL of p and q to their mixture."""
    log_p, mass = _over_kept(log_p, log_q)
    log_mean = jnp.logaddexp(log_p, jnp.where(jnp.isneginf(log_q), 0, log_q)) - math.log(2)
    return mass * (_kl(log_p, log_mean) + _kl(log_q, log_mean)) / 2


def total_variation(log_p: LogProbs, log_q: LogProbs) -> Values:
    """1 - alpha. Its gradient is faint where the two hardly overlap."""
    return 1 - acceptance(log_p, log_q)


def log_acceptance(log_p: LogProbs, log_q: LogProbs) -> Values:
    """-log alpha: total variation's gradient, divided by alpha."""
    return -jax.nn.logsumexp(jnp.minimum(log_p, log_q), -1)


def hybrid(log_p: LogProbs, log_q: LogProbs) -> Values:
    """KL where alpha is low, turning into total variation as it rises (arXiv 2602.23881)."""
    share = jnp.exp(-3 * jax.lax.stop_gradient(acceptance(log_p, log_q)))
    return share * forward_kl(log_p, log_q) + (1 - share) * total_variation(log_p, log_q)


BY_NAME: dict[str, Callable[[LogProbs, LogProbs], Values]] = {
    "kl": forward_kl,
    "reverse-kl": reverse_kl,
    "js": jensen_shannon,
    "tv": total_variation,
    "log-alpha": log_acceptance,
    "hybrid": hybrid,
}


def _kl(log_a: LogProbs, log_b: LogProbs) -> Values:
    absent = jnp.isneginf(log_a)
    return (jnp.exp(log_a) * (jnp.where(absent, 0, log_a) - jnp.where(absent, 0, log_b))).sum(-1)


def _over_kept(log_p: LogProbs, log_q: LogProbs) -> tuple[LogProbs, Values]:
    kept = jnp.where(jnp.isneginf(log_q), -jnp.inf, log_p)
    log_mass = jax.nn.logsumexp(kept, -1, keepdims=True)
    return kept - log_mass, jnp.exp(log_mass[..., 0])
