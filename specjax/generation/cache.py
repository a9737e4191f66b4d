"""What the models have read, kept from one call to the next."""

import contextlib
import threading

import jax
import numpy as np
from jaxtyping import PyTree

from specjax.decode import State, Status
from specjax.machine import allocating
from specjax.ops import sparse

_lock = threading.RLock()
"""It is reentrant, since the garbage collector may close a stream at any point."""


class PromptCache:
    """Keeps the models' caches from one call of `generate` or `stream` to the next.

    Give each turn of a conversation the same one, as `cache=`. The start that a prompt shares with
    the last call's prompt and output is then not read again. It changes no output: the rest is
    read, and so is everything if the weights or the draft have changed.

    `copy.copy` and `copy.deepcopy` give a fork, for another continuation of the same conversation.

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
        self._loan: Loan | None = None

    def __copy__(self) -> "PromptCache":
        """A fork, which shares the models. Decoding uses up a state, so it needs its own."""
        fork = PromptCache()
        with _lock, allocating("a copy of the PromptCache", "Drop a copy that is not needed."):
            fork._models, fork._state = self._models, sparse.copy(self._state)
        return fork

    def __deepcopy__(self, memo: dict[int, object]) -> "PromptCache":
        return self.__copy__()


class RowCache(PromptCache):
    """For `generate_batch`: keeps all the rows of a batch from one call to the next.

    That is a chat template's opening, in a series of calls with many short prompts.
    """


class Loan:
    """A cache's state while one call has it. Meanwhile the cache is empty."""

    def __init__(self, cache: PromptCache, models: PyTree) -> None:
        self._cache, self._models = cache, models
        with _lock:
            self._state = cache._state if _same(cache._models, models) else None
            cache._models, cache._state, cache._loan = None, None, self

    def take(self, rows: int) -> State | None:
        """The state, if it has so many rows. It is let go of here, since it may be outgrown."""
        state, self._state = self._state, None
        return state if state is not None and len(state.lengths) == rows else None

    def give_back(self, state: State | None) -> None:
        """Refills the cache, unless a later call has had it, as after a stream was abandoned."""
        usable = state is not None and _is_sound(state)
        with _lock:
            if self._cache._loan is self:
                self._cache._loan = None
                if usable:
                    self._cache._models, self._cache._state = self._models, state


def _is_sound(state: State) -> bool:
    """Ctrl-C in mid-round leaves a state used up, and a failed round leaves NaN in its caches."""
    if any(array.is_deleted() for array in jax.tree.leaves(state)):
        return False
    with contextlib.suppress(
        jax.errors.JaxRuntimeError
    ):  # the round that made it ran out of memory
        return Status.INVALID not in np.array(state.status)
    return False


def _same(one: PyTree, other: PyTree) -> bool:
    """A NumPy array can change in place, so it is never known to be the same."""
    (ours, our_tree), (theirs, their_tree) = jax.tree.flatten(one), jax.tree.flatten(other)
    same = (a is b and not isinstance(a, np.ndarray) for a, b in zip(ours, theirs, strict=True))
    return our_tree == their_tree and all(same)  # type: ignore[operator]
