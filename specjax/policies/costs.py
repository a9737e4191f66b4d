"""What the stages of a round cost in seconds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int


class Costs(NamedTuple):
    """Seconds for the whole batch, timed at a short and at a long context."""

    contexts: Float[Array | np.ndarray, "*batch 2"]
    draft: Float[Array | np.ndarray, "*batch 2"]
    """One step of the drafter, which gives its first draft."""
    verify: Float[Array | np.ndarray, "*batch k+1 2"]
    """The rest of the round, with 0 to k drafts in each row."""
    later: Float[ArrayLike, "*batch"] = np.float32(1)
    """The steps that each later draft takes: 1, or 0 if the drafter makes a block in one pass."""
    trees: Float[Array | np.ndarray, "*batch shapes 2"] | None = None
    """A whole round with a tree of each shape, if trees are allowed."""


def steps_for(later: ArrayLike, drafts: ArrayLike) -> Array:
    """The steps that so many drafts take, given `Costs.later`. It also works in NumPy."""
    return (drafts > 0) * (1 + later * (drafts - 1))  # type: ignore[operator,return-value]


def costs_at(costs: Costs, lengths: Int[Array, " batch"]) -> tuple[Array, Array]:
    """The cost of a draft step and of each number of verified drafts, at each row's length."""
    draft, verify = (at_length(costs.contexts, x, lengths) for x in (costs.draft, costs.verify))
    return draft, verify


def chain_seconds(costs: Costs, lengths: Int[Array, " batch"]) -> Float[Array, "batch k+1"]:
    """A whole round with each number of drafts, at each row's length."""
    draft, verify = costs_at(costs, lengths)
    counts = jnp.arange(verify.shape[1])[None]
    return verify + steps_for(jnp.asarray(costs.later)[:, None], counts) * draft[:, None]


@jax.vmap
def at_length(contexts: ArrayLike, seconds: ArrayLike, length: Int[Array, ""]) -> Array:
    """Attention makes a cost linear in the context.

    Past the long context all widths are taken to grow alike, since their own slopes would magnify
    the noise in the timings.
    """
    (short, long), seconds = jnp.asarray(contexts), jnp.asarray(seconds)
    share = jnp.maximum(length - short, 0) / jnp.maximum(long - short, 1)
    slope = seconds[..., 1] - seconds[..., 0]
    return seconds[..., 0] + share.clip(max=1) * slope + (share - 1).clip(0) * slope.mean()
