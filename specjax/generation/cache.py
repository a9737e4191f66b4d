"""What the models have read, kept from one call to the next."""

from typing import Any

import jax
import numpy as np

from specjax.decode import State


class PromptCache:
    """Spares `generate` or `stream` the start of a prompt that it read or wrote in its last call.

    Give each turn of a conversation the same one, as `cache=`. It changes no output: what differs
    from last time is read again, and so is everything if the weights or the draft have changed.
    """

    def __init__(self) -> None:
        self._models: Any = None
        self._state: State | None = None


def take(cache: PromptCache, models: Any) -> State | None:
    """Empties the cache, since decoding uses up the state that it is given."""
    state, cache._state = cache._state, None
    return state if _same(cache._models, models) else None


def keep(cache: PromptCache, models: Any, state: State) -> None:
    if not any(array.is_deleted() for array in jax.tree.leaves(state)):  # Ctrl-C in mid-round
        cache._models, cache._state = models, state


def known_tokens(state: State, prompt: np.ndarray) -> int:
    """How many of the prompt's tokens the caches hold. Its last always opens the first round."""
    size = max(0, min(int(state.lengths[0]), len(prompt)) - 1)
    return int(np.cumprod(np.array(state.tokens)[0, :size] == prompt[:size]).sum())


def _same(one: Any, other: Any) -> bool:
    """A NumPy array can change in place, so it is never known to be the same."""
    (ours, our_tree), (theirs, their_tree) = jax.tree.flatten(one), jax.tree.flatten(other)
    pairs = zip(ours, theirs, strict=False)
    return our_tree == their_tree and all(  # type: ignore[operator]
        a is b and not isinstance(a, np.ndarray) for a, b in pairs
    )
