"""Sample, then match: the rule that checks a tree of drafts.

At the root, a token is drawn from the target's distribution. If it is a child, the same is done at
that child. Otherwise it ends the round. Every token is thus the target's own draw, so the rule is
exact for any tree that was built without sight of those draws, and it needs no q.

Under `coupled`, the draws are plain decoding's whatever the tree. So the tree may see their noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling import Keys
from specjax.verify.coupled import Coupled
from specjax.verify.protocol import Verdict, Verifier

_SHARPNESS = 0.7
"""The target's logits are taken to be the drafter's plus an error of this size. The chance that a
token is the target's greedy choice is then the drafter's softmax at this temperature."""


class Walk(NamedTuple):
    """Where the target's draws led in one row's tree."""

    nodes: Int[Array, " k+1"]
    """The node that was reached at each depth, and then the root as a filler."""
    verdict: Verdict
    judged: Int[Array, ""]
    """How many of those nodes had children."""


def sample_then_match(
    draws: Int[Array, " nodes"],
    tokens: Int[Array, " nodes"],
    ancestors: Bool[Array, "nodes nodes"],
    num_draft: int,
) -> Walk:
    """Follows the target's draw at each node. No two children of a node may have the same token."""
    depths, index = ancestors.sum(-1) - 1, jnp.arange(len(tokens), dtype=jnp.int32)
    is_parent = ancestors & (depths[None] == depths[:, None] - 1)
    matches = (~is_parent | (draws[None] == tokens[:, None])).all(-1)
    reached = (matches[None] | ~ancestors).all(-1) & (depths >= 0)
    at_depth = reached[None] & (depths[None] == jnp.arange(num_draft + 1)[:, None])
    nodes, accepted = jnp.where(at_depth, index[None], 0).max(-1), reached[1:].sum(dtype=jnp.int32)
    judged = (reached & is_parent.any(0)).sum(dtype=jnp.int32)
    return Walk(nodes, Verdict(accepted, draws[nodes[accepted]]), judged)


def ranking_temperature(temperature: Array) -> Array:
    """The temperature of the drafter's distribution that `chances_of` takes."""
    return jnp.maximum(temperature, _SHARPNESS)


def chances_of(
    probs: Float[Array, "batch n vocab"],
    temperature: Float[Array, " batch"],
    verifier: Verifier,
    keys: Keys,
    depth: Int[Array, ""],
) -> Float[Array, "batch n vocab"]:
    """Guesses at the chance that the target draws each token, from the drafter's distribution.

    With the Gumbel noise g known, the target takes the largest of logits + temperature * g. That is
    a greedy choice, whose chances are found in the same way.
    """
    if not isinstance(verifier, Coupled):
        return probs
    noise = -jnp.log(jax.vmap(lambda keys: verifier.waits(keys, depth, probs.shape[-1]))(keys))
    logits = ranking_temperature(temperature)[:, None, None] * jnp.log(probs)
    noise = jnp.where(temperature[:, None] > 0, temperature[:, None] * noise, 0)
    return jax.nn.softmax((logits + noise[:, None]) / _SHARPNESS)
