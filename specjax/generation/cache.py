"""What the models have read, kept from one call to the next."""

import jax
import numpy as np
from jaxtyping import PyTree

from specjax.decode import State


class PromptCache:
    """Keeps the models' caches from one call of `generate` or `stream` to the next.

    Give each turn of a conversation the same one, as `cache=`. The start that a prompt shares with
    the last call's prompt and output is then not read again. It changes no output: the rest is
    read, and so is everything if the weights or the draft have changed.

    Examples:
        >>> import specjax
        >>> target, cache = specjax.testing.toy_model(0), specjax.PromptCache()
        >>> first = specjax.generate(target, [0, 1, 2], max_new_tokens=4, cache=cache)
        >>> second = specjax.generate(target, [0, 1, 2, *first.tokens, 3], cache=cache)
        >>> second.stats.cached_tokens
        6
    """

    def __init__(self) -> None:
        self._models: PyTree = None
        self._state: State | None = None


def take(cache: PromptCache, models: PyTree) -> State | None:
    """Empties the cache, since decoding uses up the state that it is given."""
    state, cache._state = cache._state, None
    return state if _same(cache._models, models) else None


def keep(cache: PromptCache, models: PyTree, state: State) -> None:
    if not any(array.is_deleted() for array in jax.tree.leaves(state)):  # Ctrl-C in mid-round
        cache._models, cache._state = models, state


def cached_tokens(state: State, prompt: np.ndarray) -> int:
    """How many of the prompt's tokens the caches hold. Its last always opens the first round."""
    size = max(0, min(int(state.lengths[0]), len(prompt)) - 1)
    return int(np.cumprod(np.array(state.tokens)[0, :size] == prompt[:size]).sum())


def _same(one: PyTree, other: PyTree) -> bool:
    """A NumPy array can change in place, so it is never known to be the same."""
    (ours, our_tree), (theirs, their_tree) = jax.tree.flatten(one), jax.tree.flatten(other)
    same = (a is b and not isinstance(a, np.ndarray) for a, b in zip(ours, theirs, strict=True))
    return our_tree == their_tree and all(same)  # type: ignore[operator]
