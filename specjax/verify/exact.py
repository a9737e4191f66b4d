"""Two rules for accepting drafts that leave the target's distribution unchanged.

The notation is the papers': x_i is the draft in slot i, q_i is the distribution that it was drawn
from, and p_i is the target's distribution there. A slot whose q_i is all zeros holds no draft.

At temperature 0 every distribution is a point mass, and both rules accept the drafts up to the
first that is not the target's choice.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from specjax.sampling import draw
from specjax.verify.protocol import Verdict

Tokens = Int[Array, " k"]
DraftProbs = Float[Array, "k vocab"]
TargetProbs = Float[Array, "k+1 vocab"]


def rejection(
    key: Key[Array, ""], draft_tokens: Tokens, draft_probs: DraftProbs, target_probs: TargetProbs
) -> Verdict:
    """Accepts drafts one at a time until one fails: standard speculative sampling.

    The draft x_i is accepted with probability min(1, p_i(x_i) / q_i(x_i)). If slot n is the first
    to fail, the next token is drawn from the residual max(p_n - q_n, 0), normalised. If all k
    drafts are accepted, it is drawn from p_k.

    From Leviathan et al. (2023, arXiv 2211.17192) and Chen et al. (2023).

    Args:
        key: A random key, independent of the one that drew the drafts.
        draft_tokens: The drafts x, as [k].
        draft_probs: The distributions q that they were drawn from, as [k, vocab].
        target_probs: The target's distributions p in each slot and after the last, as
            [k + 1, vocab].

    Returns:
        The number n of drafts that are accepted, and the token that follows them.

    Raises:
        ValueError: If the shapes do not fit together.

    Examples:
        The drafter is certain of the tokens 0 and 1, but the target wants 0 and then 2.

        >>> import jax, jax.numpy as jnp, specjax
        >>> drafts = jnp.array([0, 1])
        >>> q, p = jax.nn.one_hot(drafts, 3), jax.nn.one_hot(jnp.array([0, 2, 1]), 3)
        >>> verdict = specjax.verify.rejection(jax.random.key(0), drafts, q, p)
        >>> int(verdict.num_accepted), int(verdict.next_token)
        (1, 2)
    """
    x, q, p = _checked(draft_tokens, draft_probs, target_probs)
    test_key, draw_key = jax.random.split(key)
    passed = jax.random.uniform(test_key, x.shape) < _ratios(x, q, p)
    n = jnp.cumprod(passed).sum(dtype=jnp.int32)
    return Verdict(n, _draw_residual(draw_key, jnp.maximum(p[n] - q[n], 0), p[n]))


def block(
    key: Key[Array, ""], draft_tokens: Tokens, draft_probs: DraftProbs, target_probs: TargetProbs
) -> Verdict:
    """Judges each prefix as a whole, so a likely draft can make up for an unlikely one before it.

    The prefix of the first i drafts has the weight w_i, and passes with probability h_i::

        w_0 = 1,    w_{i+1} = min(1, w_i p_i(x_i) / q_i(x_i))
        m_i = sum over x of max(w_i p_i(x) - q_i(x), 0)
        h_i = m_i / (m_i + 1 - w_i)

    The longest prefix that passes is accepted, even if a shorter one failed. With n its length, the
    next token is drawn from max(w_n p_n - q_n, 0), normalised. After the last draft q is zero, so
    h_k = w_k and the token comes from p_k.

    This is block verification, from Sun et al. (2024, arXiv 2403.10444). On average it accepts at
    least as many drafts as `rejection`.

    Args:
        key: A random key, independent of the one that drew the drafts.
        draft_tokens: The drafts x, as [k].
        draft_probs: The distributions q that they were drawn from, as [k, vocab].
        target_probs: The target's distributions p in each slot and after the last, as
            [k + 1, vocab].

    Returns:
        The number n of drafts that are accepted, and the token that follows them.

    Raises:
        ValueError: If the shapes do not fit together.

    Examples:
        The target agrees with both drafts, so the round also gains its next token.

        >>> import jax, jax.numpy as jnp, specjax
        >>> drafts = jnp.array([0, 1])
        >>> q, p = jax.nn.one_hot(drafts, 3), jax.nn.one_hot(jnp.array([0, 1, 2]), 3)
        >>> verdict = specjax.verify.block(jax.random.key(0), drafts, q, p)
        >>> int(verdict.num_accepted), int(verdict.next_token)
        (2, 2)
    """
    x, q, p = _checked(draft_tokens, draft_probs, target_probs)
    test_key, draw_key = jax.random.split(key)
    weights = [jnp.ones((), jnp.float32)]
    for ratio in _ratios(x, q, p):
        weights.append(jnp.minimum(1, weights[-1] * ratio))
    w = jnp.stack(weights)
    m = jnp.where(w > 0, jnp.maximum(w[:, None] * p - q, 0).sum(-1), 0)
    passed = jax.random.uniform(test_key, w.shape) * (m + (1 - w)) < m  # u < h, which may be 0/0
    n = jnp.where(passed, jnp.arange(len(w), dtype=jnp.int32), 0).max()
    return Verdict(n, _draw_residual(draw_key, jnp.maximum(w[n] * p[n] - q[n], 0), p[n]))


def _checked(tokens: Array, q: Array, p: Array) -> tuple[Array, Array, Array]:
    """Checks the shapes, and pads q with a slot of zeros, since no draft follows the last."""
    tokens, q, p = jnp.asarray(tokens), jnp.asarray(q, jnp.float32), jnp.asarray(p, jnp.float32)
    if not (p.ndim == 2 and tokens.shape == (len(p) - 1,) and q.shape == p[1:].shape):
        raise ValueError(
            "A verifier takes tokens [k], draft probabilities [k, vocab] and target "
            f"probabilities [k + 1, vocab], not {tokens.shape}, {q.shape} and {p.shape}."
        )
    return tokens, jnp.pad(q, ((0, 1), (0, 0))), p


def _ratios(x: Array, q: Array, p: Array) -> Array:
    """p_i(x_i) / q_i(x_i) in each slot, or 0 where the drafter could not have drawn x_i."""
    slots = jnp.arange(len(x))
    q_x, p_x = q[slots, x], p[slots, x]
    return jnp.where((q_x > 0) & (p_x > 0), p_x / q_x, 0)


def _draw_residual(key: Array, residual: Array, p: Array) -> Array:
    # When p and q differ by rounding alone, a token can fail and yet leave no residual.
    return draw(key, jnp.where(residual.sum() > 0, residual, p))
