"""Two ways to accept a draft that leave the target's distribution unchanged.

At temperature 0 every distribution is a point mass, and both keep drafts up to the first that is
not the target's choice. A slot whose draft probabilities are all zero holds no draft.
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
    """Keeps each token with probability min(1, p/q), until one fails.

    From Leviathan et al. (2023) and Chen et al. (2023).

    >>> q, p = jnp.eye(3)[jnp.array([0, 1])], jnp.eye(3)[jnp.array([0, 2, 1])]
    >>> [int(x) for x in rejection(jax.random.key(0), jnp.array([0, 1]), q, p)]
    [1, 2]
    """
    tokens, q, p = _arrays(draft_tokens, draft_probs, target_probs)
    test_key, draw_key = jax.random.split(key)
    passed = jax.random.uniform(test_key, tokens.shape) < _ratios(tokens, q, p)
    n = jnp.cumprod(passed).sum(dtype=jnp.int32)
    return Verdict(n, _correction(draw_key, jnp.maximum(p[n] - q[n], 0), p[n]))


def block(
    key: Key[Array, ""], draft_tokens: Tokens, draft_probs: DraftProbs, target_probs: TargetProbs
) -> Verdict:
    """Judges each prefix as a whole, so a likely token can make up for an unlikely one before it.

    From Sun et al. (2024). On average it keeps at least as many tokens as `rejection`.

    >>> q, p = jnp.eye(3)[jnp.array([0, 1])], jnp.eye(3)[jnp.array([0, 1, 2])]
    >>> [int(x) for x in block(jax.random.key(0), jnp.array([0, 1]), q, p)]
    [2, 2]
    """
    tokens, q, p = _arrays(draft_tokens, draft_probs, target_probs)
    test_key, draw_key = jax.random.split(key)
    weights = [jnp.ones((), jnp.float32)]
    for ratio in _ratios(tokens, q, p):
        weights.append(jnp.minimum(1, weights[-1] * ratio))
    w = jnp.stack(weights)
    # Where the draft ends q is zero, so the mass is w and the chance of passing is w too.
    mass = jnp.where(w > 0, jnp.maximum(w[:, None] * p - q, 0).sum(-1), 0)
    passed = jax.random.uniform(test_key, w.shape) * (mass + (1 - w)) < mass
    n = jnp.where(passed, jnp.arange(len(w), dtype=jnp.int32), 0).max()
    return Verdict(n, _correction(draw_key, jnp.maximum(w[n] * p[n] - q[n], 0), p[n]))


def _arrays(tokens: Array, q: Array, p: Array) -> tuple[Array, Array, Array]:
    """Checks the shapes, and gives q a last row of zeros: after the draft there is no draft."""
    tokens, q, p = jnp.asarray(tokens), jnp.asarray(q, jnp.float32), jnp.asarray(p, jnp.float32)
    if not (p.ndim == 2 and tokens.shape == (len(p) - 1,) and q.shape == p[1:].shape):
        raise ValueError(
            "A verifier takes tokens [k], draft probabilities [k, vocab] and target "
            f"probabilities [k + 1, vocab], not {tokens.shape}, {q.shape} and {p.shape}."
        )
    return tokens, jnp.pad(q, ((0, 1), (0, 0))), p


def _ratios(tokens: Array, q: Array, p: Array) -> Array:
    """p/q at each drafted token, and 0 at a token that the drafter could not have drawn."""
    slots = jnp.arange(len(tokens))
    drafted, wanted = q[slots, tokens], p[slots, tokens]
    return jnp.where((drafted > 0) & (wanted > 0), wanted / drafted, 0)


def _correction(key: Array, residual: Array, p: Array) -> Array:
    # When p and q differ by rounding alone, a token can fail and yet leave no residual.
    return draw(key, jnp.where(residual.sum() > 0, residual, p))
