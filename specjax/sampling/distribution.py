"""The distribution that options make of logits. Draft and target both pass through here."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from specjax.sampling.options import Options

Logits = Float[Array, "batch slots vocab"]

_BITS = np.array([[1 << shift] for shift in range(31, -1, -1)], np.uint32)
_DIGITS = np.array([[d << shift for d in range(16)] for shift in range(28, -1, -4)], np.uint32)
"""What each pass over the vocabulary tries adding to the cut. A CPU pays for each sum, so it tries
one bit. An accelerator pays for each kernel, so it tries every hexadecimal digit, in 8 passes."""


def distribution(logits: Logits, options: Options) -> Float[Array, "batch slots vocab"]:
    """Probabilities after temperature, top-k, top-p and min-p, for options with rows.

    Temperature 0 gives the limit: all the mass on the first of the likeliest tokens. A row's
    result does not depend on the others; the branches only skip work that no row needs.

    >>> options = Options(temperature=1.0, top_k=2).for_rows(1)
    >>> distribution(jnp.log(jnp.array([[[0.6, 0.2, 0.15, 0.05]]])), options).round(2)
    Array([[[0.75, 0.25, 0.  , 0.  ]]], dtype=float32)
    """
    logits = logits.astype(jnp.float32)
    sampled = options.temperature[:, None, None] > 0

    def greedy() -> Logits:
        return jax.nn.one_hot(_first_largest(logits), logits.shape[-1])

    def mixed(cuts: bool) -> Logits:
        return jnp.where(sampled, _sampling_distribution(logits, options, cuts), greedy())

    # One choice of three, since each conditional costs an H100 some 10 microseconds.
    cut = (options.temperature > 0) & ((options.top_k > 0) | (options.top_p < 1))
    branches = greedy, functools.partial(mixed, False), functools.partial(mixed, True)
    return lax.switch(sampled.any().astype(jnp.int32) + cut.any(), branches)


def permitted(logits: Logits, probs: Logits, options: Options) -> Logits:
    """The logits of the tokens that the filters leave, and -inf elsewhere.

    `probs` is their `distribution`. A greedy row is filtered as if at temperature 1.
    """
    greedy = options.temperature == 0
    cuts = greedy & ((options.top_k > 0) | (options.top_p < 1) | (options.min_p > 0))
    probs = jnp.where(greedy[:, None, None], 1, probs)

    def filtered() -> Logits:
        return jnp.where(cuts[:, None, None], _sampling_distribution(logits, options), probs)

    return jnp.where(lax.cond(cuts.any(), filtered, lambda: probs) > 0, logits, -jnp.inf)


def draw(key: Key[Array, ""], weights: Float[Array, " vocab"]) -> Int[Array, ""]:
    """An index with probability in proportion to its weight, and never one of weight 0.

    A block is drawn and then an index in it: two random numbers where the Gumbel trick needs one
    for each token, and sums short enough for float32 to keep the rare tokens.
    """
    side = math.isqrt(len(weights) - 1) + 1
    blocks = jnp.pad(weights, (0, side * side - len(weights))).reshape(side, side)
    noise = jax.random.uniform(key, (2,))
    block = _invert(blocks.sum(-1), noise[0])
    return block * side + _invert(blocks[block], noise[1])


def _invert(weights: Array, uniform: Array) -> Array:
    """The last index of positive weight whose interval starts at or below the noise."""
    ends = lax.platform_dependent(weights, cpu=jnp.cumsum, default=_sums_at_once)
    starts = jnp.concatenate([jnp.zeros(1, ends.dtype), ends[:-1]])
    index = jnp.arange(len(weights), dtype=jnp.int32)
    first = jnp.argmax(weights > 0).astype(jnp.int32)
    return jnp.where((weights > 0) & (starts <= uniform * ends[-1]), index, first).max()


def _sums_at_once(weights: Array) -> Array:
    """`cumsum` as one parallel reduction. In XLA's own, each GPU thread adds its terms in turn."""
    index = jnp.arange(len(weights))
    return jnp.where(index[None] <= index[:, None], weights[None], 0).sum(-1)


def _first_largest(logits: Logits) -> Int[Array, "batch slots"]:
    # Two plain reductions vectorise on a CPU, and argmax's reduction over pairs does not.
    index = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
    return jnp.where(logits == logits.max(-1, keepdims=True), index, logits.shape[-1]).min(-1)


def _sampling_distribution(logits: Logits, options: Options, cuts: bool = True) -> Logits:
    """Without `cuts`, no row that is read may have a top-k or a top-p."""
    by_row = options.temperature, options.top_k, options.top_p, options.min_p
    temperature, top_k, top_p, min_p = (x[:, None, None] for x in by_row)
    gaps = logits - logits.max(-1, keepdims=True)
    weights = jnp.exp(gaps / jnp.where(temperature > 0, temperature, 1))
    if cuts:
        weights = _keep(logits, weights, top_k > 0, jnp.ones_like(weights), top_k)
        weights = _keep(logits, weights, top_p < 1, weights, top_p * weights.sum(-1, keepdims=True))
    weights = jnp.where(weights < min_p, 0, weights)  # the likeliest has weight 1
    return weights / weights.sum(-1, keepdims=True)


def _keep(logits: Logits, weights: Logits, wanted: Array, sizes: Array, total: Array) -> Logits:
    """Zeroes all weights but those of the fewest top tokens whose sizes reach the total."""

    def filtered() -> Logits:
        return jnp.where(_top(logits, sizes, total) | ~wanted, weights, 0)

    return lax.cond(wanted.any(), filtered, lambda: weights)


def _top(logits: Logits, sizes: Array, total: Array) -> Bool[Array, "batch slots vocab"]:
    """Finds the cut digit by digit. It is exact, and its sums cost far less than one sort."""
    bits = lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    sign = jnp.uint32(2**31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # ordered as the floats are
    refine = functools.partial(_refine, ranks, sizes, total)
    lowest = jnp.zeros((*ranks.shape[:2], 1), jnp.uint32)

    def by_bits() -> Array:
        return lax.scan(lambda cut, bit: (refine(cut, bit), None), lowest, jnp.asarray(_BITS))[0]

    def by_digits() -> Array:
        # With the digits fused in, a GPU would compile a kernel for each pass, not one for all.
        return functools.reduce(refine, lax.optimization_barrier(list(_DIGITS)), lowest)

    return ranks >= lax.platform_dependent(cpu=by_bits, default=by_digits)


def _refine(ranks: Array, sizes: Array, total: Array, cut: Array, additions: Array) -> Array:
    """The highest cut, with one of the additions, from which up the sizes reach the total."""
    # The trials are the last axis, so that one read of a token serves them all.
    trials = cut | additions[None, None]
    held = jnp.where(ranks[..., None] >= trials[:, :, None], sizes[..., None], 0).sum(2)
    return jnp.where((held >= total) & (held > 0), trials, cut).max(-1, keepdims=True)
