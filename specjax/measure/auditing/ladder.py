"""The reference's logits at each token, small enough to try any temperature or filter on.

The likeliest tokens have a rung each. The rest share rungs, by their logits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.measure.auditing.claims import Claim, Sampler
from specjax.measure.forcing import teacher_forced
from specjax.models import Model

NOISE = 0.4
"""How far honest arithmetic at 16 bits may move the gap between two logits, but for rare cases."""

_OWN, _SHARED, _STEP = 64, 128, 0.2
_FLOOR = -1e4
_NEVER = 30
"""A token this many nats below the best does not come up by chance."""


class Ladder(NamedTuple):
    """[tokens, rungs], the likeliest first, unless it says otherwise."""

    gaps: np.ndarray
    """A rung's mean logit, less the largest."""
    sizes: np.ndarray
    """How many tokens it has."""
    ids: np.ndarray
    """The token of each rung that has only one, and else -1."""
    ends: np.ndarray
    """Whether it is an end token."""
    chosen: np.ndarray
    """[tokens]: the rung of the token that was written."""

    def at_chosen(self, values: np.ndarray) -> np.ndarray:
        return values[np.arange(len(values)), self.chosen]

    def select(self, tokens: np.ndarray | slice) -> "Ladder":
        return Ladder(*(array[tokens] for array in self))

    def top(self, rungs: int) -> "Ladder":
        """The highest rungs, which must hold the chosen ones."""
        gaps, sizes, ids, ends = (array[:, :rungs] for array in self[:-1])
        return Ladder(gaps, sizes, ids, ends, self.chosen)

    @property
    def above(self) -> np.ndarray:
        """How many tokens are on higher rungs."""
        return self.sizes.cumsum(-1) - self.sizes

    def weights(self, temperature: float) -> np.ndarray:
        """In proportion to each rung's probability."""
        return self.sizes * np.exp(np.maximum(self.gaps, -80 * temperature) / temperature)

    def cut(self, sampler: Sampler, filtered_at: float, slack: float = 0.0) -> np.ndarray:
        """The lowest gap that the filters keep, if they see logits at temperature `filtered_at`.

        `slack` is an error in the logits, which loosens each filter or, if negative, tightens it.
        Engines differ in what top-p is a share of, so it also takes the loosest or the tightest.
        """
        kept = self.sizes > 0
        least = filtered_at * np.log(sampler.min_p) if sampler.min_p else -np.inf
        if sampler.top_k:
            kept = kept & (self.above < sampler.top_k)
        if sampler.top_p < 1:
            left = (kept & (self.gaps >= least if slack < 0 else True)) | (slack > 0)
            weights = np.where(left, self.weights(filtered_at), 0)
            lower = weights[:, ::-1].cumsum(-1)[:, ::-1]
            odds = sampler.top_p / (1 - sampler.top_p) * np.exp(min(slack / filtered_at, 40))
            kept = kept & (lower[:, :1] - lower <= odds * lower)
        return np.maximum(np.where(kept, self.gaps, 0).min(-1), least) - slack

    def bounds(self, sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
        """The gap above which a token is surely allowed, and that below which it surely is not.

        Both hold whether the temperature comes before the filters or after them.
        """
        never = np.full(len(self.gaps), -_NEVER * sampler.temperature)
        if not sampler.temperature or sampler == Sampler(sampler.temperature):
            return never, never - NOISE
        orders = {sampler.temperature, 1.0}
        sure = np.max([never, *(self.cut(sampler, t, -NOISE / 2) for t in orders)], 0)
        possible = np.min([self.cut(sampler, t, NOISE) for t in orders], 0)
        return np.minimum(sure, 0), np.maximum(possible, never - NOISE)


def climb(target: Model, claim: Claim) -> Ladder:
    """Of a claim's tokens, from one pass of the reference."""
    gaps, sizes, ids, chosen = teacher_forced(target, claim.request, claim.tokens, _rungs)
    ends = np.isin(ids, claim.request.options.stop_tokens) & (ids >= 0)
    return Ladder(gaps, sizes, ids, ends, chosen)


def join(ladders: list[Ladder]) -> Ladder:
    return Ladder(*map(np.concatenate, zip(*ladders, strict=True)))


def _rungs(logits: Array, tokens: Array, _: None) -> tuple[Array, ...]:
    gaps = jnp.maximum(logits - logits.max(-1, keepdims=True), _FLOOR)
    own, rows = min(_OWN, gaps.shape[-1]), jnp.arange(len(gaps))[:, None]
    top, ids = jax.lax.top_k(gaps, own)
    edge = top.min(-1, keepdims=True)  # a slice would turn XLA's top-k into a whole sort
    # The last rung holds the banned tokens, so that they drag down no other's mean.
    depth = jnp.clip((edge - gaps) / _STEP, 0, _SHARED - 2).astype(jnp.int32)
    rungs = own + jnp.where(gaps > _FLOOR, depth, _SHARED - 1)
    rungs = rungs.at[rows, ids].set(jnp.arange(own, dtype=jnp.int32)[None])
    count = own + _SHARED * (own < gaps.shape[-1])
    sizes, sums = (jnp.zeros((len(gaps), count)).at[rows, rungs].add(x) for x in (1.0, gaps))
    means = jnp.where(sizes > 0, sums / sizes, _FLOOR)
    ids = jnp.pad(ids, ((0, 0), (0, count - own)), constant_values=-1)
    return means, sizes, ids, rungs[rows[:, 0], tokens]
