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

_HYBRID_DECAY = 3
"""How fast `hybrid` leaves KL as the acceptance rises. The value is its paper's."""

__all__ = [
    "acceptance",
    "dspark",
    "forward_kl",
    "hybrid",
    "jensen_shannon",
    "log_acceptance",
    "reverse_kl",
    "total_variation",
]


def acceptance(log_p: LogProbs, log_q: LogProbs) -> Values:
    """The chance that a token drawn from q is accepted (Leviathan et al., arXiv 2211.17192).

        alpha = sum_x min(p(x), q(x))

    Args:
        log_p: The target's log-probabilities, over the last axis.
        log_q: The draft's log-probabilities, in the same shape.

    Returns:
        alpha at each position.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> log_p, log_q = jnp.log(jnp.array([[0.6, 0.4], [0.85, 0.15]]))
        >>> round(float(specjax.distill.losses.acceptance(log_p, log_q)), 3)
        0.75
    """
    return jnp.exp(jnp.minimum(log_p, log_q)).sum(-1)


def forward_kl(log_p: LogProbs, log_q: LogProbs) -> Values:
    """The Kullback-Leibler divergence from the target to the draft.

        KL(p, q) = sum_x p(x) log(p(x) / q(x))

    It pushes q to cover every token that p allows. For a greedy target it is the cross-entropy.

    Args:
        log_p: The target's log-probabilities, over the last axis.
        log_q: The draft's log-probabilities, in the same shape.

    Returns:
        The divergence, in nats, at each position.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> log_p, log_q = jnp.log(jnp.array([[0.6, 0.4], [0.85, 0.15]]))
        >>> round(float(specjax.distill.losses.forward_kl(log_p, log_q)), 3)
        0.183
    """
    log_p, mass = _over_kept(log_p, log_q)
    return mass * _kl(log_p, log_q)


def reverse_kl(log_p: LogProbs, log_q: LogProbs) -> Values:
    """The Kullback-Leibler divergence from the draft to the target.

        KL(q, p) = sum_x q(x) log(q(x) / p(x))

    It pushes q away from the tokens that p finds unlikely.

    Args:
        log_p: The target's log-probabilities, over the last axis.
        log_q: The draft's log-probabilities, in the same shape.

    Returns:
        The divergence, in nats, at each position.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> log_p, log_q = jnp.log(jnp.array([[0.6, 0.4], [0.85, 0.15]]))
        >>> round(float(specjax.distill.losses.reverse_kl(log_p, log_q)), 3)
        0.149
    """
    log_p, mass = _over_kept(log_p, log_q)
    return mass * _kl(log_q, log_p)


def jensen_shannon(log_p: LogProbs, log_q: LogProbs) -> Values:
    """The Jensen-Shannon divergence, which is symmetric and at most log 2.

        JS(p, q) = (KL(p, m) + KL(q, m)) / 2,  where m = (p + q) / 2

    Args:
        log_p: The target's log-probabilities, over the last axis.
        log_q: The draft's log-probabilities, in the same shape.

    Returns:
        The divergence, in nats, at each position.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> log_p, log_q = jnp.log(jnp.array([[0.6, 0.4], [0.85, 0.15]]))
        >>> round(float(specjax.distill.losses.jensen_shannon(log_p, log_q)), 3)
        0.04
    """
    log_p, mass = _over_kept(log_p, log_q)
    log_mean = jnp.logaddexp(log_p, jnp.where(jnp.isneginf(log_q), 0, log_q)) - math.log(2)
    return mass * (_kl(log_p, log_mean) + _kl(log_q, log_mean)) / 2


def total_variation(log_p: LogProbs, log_q: LogProbs) -> Values:
    """The total variation distance, which is the chance that a draft is rejected.

        TV(p, q) = sum_x |p(x) - q(x)| / 2 = 1 - alpha

    Its gradient is faint where p and q hardly overlap.

    Args:
        log_p: The target's log-probabilities, over the last axis.
        log_q: The draft's log-probabilities, in the same shape.

    Returns:
        The distance at each position.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> log_p, log_q = jnp.log(jnp.array([[0.6, 0.4], [0.85, 0.15]]))
        >>> round(float(specjax.distill.losses.total_variation(log_p, log_q)), 3)
        0.25
    """
    return 1 - acceptance(log_p, log_q)


def log_acceptance(log_p: LogProbs, log_q: LogProbs) -> Values:
    """The negative logarithm of the acceptance.

        -log alpha = -log sum_x min(p(x), q(x))

    Its gradient is that of `total_variation` divided by alpha, so it stays strong at a low alpha.

    Args:
        log_p: The target's log-probabilities, over the last axis.
        log_q: The draft's log-probabilities, in the same shape.

    Returns:
        The loss at each position.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> log_p, log_q = jnp.log(jnp.array([[0.6, 0.4], [0.85, 0.15]]))
        >>> round(float(specjax.distill.losses.log_acceptance(log_p, log_q)), 3)
        0.288
    """
    return -jax.nn.logsumexp(jnp.minimum(log_p, log_q), -1)


def hybrid(log_p: LogProbs, log_q: LogProbs) -> Values:
    """KL where the acceptance is low, turning into total variation as it rises (arXiv 2602.23881).

        w KL(p, q) + (1 - w) TV(p, q),  where w = exp(-3 alpha)

    Each position has its own w, and no gradient flows through it.

    Args:
        log_p: The target's log-probabilities, over the last axis.
        log_q: The draft's log-probabilities, in the same shape.

    Returns:
        The loss at each position.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> log_p, log_q = jnp.log(jnp.array([[0.6, 0.4], [0.85, 0.15]]))
        >>> round(float(specjax.distill.losses.hybrid(log_p, log_q)), 3)
        0.243
    """
    share = jnp.exp(-_HYBRID_DECAY * jax.lax.stop_gradient(acceptance(log_p, log_q)))
    return share * forward_kl(log_p, log_q) + (1 - share) * total_variation(log_p, log_q)


def dspark(log_p: LogProbs, log_q: LogProbs) -> Values:
    """Mostly the L1 distance, with a little cross-entropy, as DSpark trains (arXiv 2607.05147).

        0.1 KL(p, q) + 0.9 sum_x |p(x) - q(x)|

    The paper takes the cross-entropy at the sampled token. KL has that one's mean gradient.

    Args:
        log_p: The target's log-probabilities, over the last axis.
        log_q: The draft's log-probabilities, in the same shape.

    Returns:
        The loss at each position.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> log_p, log_q = jnp.log(jnp.array([[0.6, 0.4], [0.85, 0.15]]))
        >>> round(float(specjax.distill.losses.dspark(log_p, log_q)), 3)
        0.468
    """
    return 0.1 * forward_kl(log_p, log_q) + 0.9 * 2 * total_variation(log_p, log_q)


BY_NAME: dict[str, Callable[[LogProbs, LogProbs], Values]] = {
    "kl": forward_kl,
    "reverse-kl": reverse_kl,
    "js": jensen_shannon,
    "tv": total_variation,
    "log-alpha": log_acceptance,
    "hybrid": hybrid,
    "dspark": dspark,
}


def _kl(log_a: LogProbs, log_b: LogProbs) -> Values:
    absent = jnp.isneginf(log_a)
    return (jnp.exp(log_a) * (jnp.where(absent, 0, log_a) - jnp.where(absent, 0, log_b))).sum(-1)


def _over_kept(log_p: LogProbs, log_q: LogProbs) -> tuple[LogProbs, Values]:
    """p renormalised over the tokens that q can draft, and the mass that those held."""
    kept = jnp.where(jnp.isneginf(log_q), -jnp.inf, log_p)
    log_mass = jax.nn.logsumexp(kept, -1, keepdims=True)
    return kept - log_mass, jnp.exp(log_mass[..., 0])
