"""The options of decoding, as a pytree, so that changing a value compiles nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.errors import OptionError

DEFAULT_NUM_DRAFT = 4
MAX_NUM_DRAFT = 64
_INT_MAX = 2**31 - 1
_STOP_BUCKET = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Options:
    """How to decode. All fields but the last two are one value, or an array with one a row."""

    temperature: Any = 0.0
    """0 is greedy."""
    top_k: Any = 0
    """Keep the k likeliest tokens, and any that tie with the last. 0 or None keeps all."""
    top_p: Any = 1.0
    """Then keep the fewest likeliest tokens that hold this much of what is left, with ties."""
    max_new_tokens: Any = 256
    stop_tokens: Any = ()
    """Ids that end a row. Negative ids pad the rows of a [batch, n] array."""
    num_draft: int = field(default=DEFAULT_NUM_DRAFT, metadata={"static": True})
    """Tokens drafted in each round. It is a shape, so each value compiles once."""
    top_logprobs: int = field(default=0, metadata={"static": True})
    """How many of the target's likeliest tokens to record at each position. Also a shape."""

    def checked(self) -> "Options":
        """These options as arrays of fixed types. Traced values cannot be checked, and pass."""
        if not is_whole(self.num_draft) or not 0 <= self.num_draft <= MAX_NUM_DRAFT:
            raise OptionError(
                f"num_draft must be a whole number from 0 to {MAX_NUM_DRAFT}, "
                f"not {self.num_draft!r}."
            )
        if not is_whole(self.top_logprobs) or self.top_logprobs < 0:
            raise OptionError(
                f"top_logprobs must be a whole number, 0 or more, not {self.top_logprobs!r}."
            )
        top_k = 0 if self.top_k is None else self.top_k
        top_p = 1.0 if self.top_p is None else self.top_p
        return Options(
            temperature=_real("temperature", self.temperature, "0 or more", lambda t: t >= 0),
            top_k=_count("top_k", top_k, least=0),
            top_p=_real("top_p", top_p, "above 0 and at most 1", lambda p: (p > 0) & (p <= 1)),
            max_new_tokens=_count("max_new_tokens", self.max_new_tokens, least=1),
            stop_tokens=_stop_tokens(self.stop_tokens),
            num_draft=int(self.num_draft),
            top_logprobs=int(self.top_logprobs),
        )

    def for_rows(self, batch: int) -> "Options":
        """These options with a leading axis of `batch` on every field."""
        options = self.checked()
        names = "temperature", "top_k", "top_p", "max_new_tokens"
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, (batch,))
        shapes["stop_tokens"] = (batch, options.stop_tokens.shape[-1])
        for name, shape in shapes.items():
            if (found := getattr(options, name).shape) not in (shape, shape[1:]):
                raise OptionError(f"{name} has shape {found}, which does not suit {batch} rows.")
        rows: Any = {
            name: jnp.broadcast_to(getattr(options, name), shapes[name]) for name in shapes
        }
        return replace(options, **rows)


def stack(rows: Sequence[Options]) -> Options:
    """The options of a batch, from the checked options of each row."""
    width = max(len(row.stop_tokens) for row in rows)
    padded = [replace(row, stop_tokens=_pad(row.stop_tokens, width)) for row in rows]
    return jax.tree.map(lambda *values: np.stack(values), *padded)


def is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([_listed(value)]))


def _listed(value: Any) -> Any:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else value


def _array(value: Any) -> np.ndarray:
    try:
        return np.asarray(_listed(value))
    except ValueError:  # ragged
        return np.asarray(None)


def _real(name: str, value: Any, wanted: str, allowed: Any) -> Any:
    if _traced(value):
        return jnp.asarray(value, jnp.float32)
    array = _array(value)
    finite = array.dtype.kind in "fiu" and np.all(np.abs(array) <= np.finfo(np.float32).max)
    if not finite or not np.all(allowed(array)):
        raise OptionError(f"{name} must be a finite number, {wanted}, not {value!r}.")
    return array.astype(np.float32)


def _count(name: str, value: Any, least: int) -> Any:
    if _traced(value):
        return jnp.asarray(value, jnp.int32)
    array = _array(min(value, _INT_MAX) if is_whole(value) else value)
    if array.dtype.kind not in "iu" or np.any(array < least):
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return np.minimum(array.astype(np.int64), _INT_MAX).astype(np.int32)


def _stop_tokens(value: Any) -> Any:
    if _traced(value):
        return jnp.atleast_1d(jnp.asarray(value, jnp.int32))
    array = np.atleast_1d(_array(value))
    if array.size and (array.dtype.kind not in "iu" or np.any(array > _INT_MAX)):
        raise OptionError(f"stop_tokens must be a list of token ids, not {value!r}.")
    width = max(1, math.ceil(array.shape[-1] / _STOP_BUCKET)) * _STOP_BUCKET
    return _pad(array.astype(np.int32), width)


def _pad(ids: np.ndarray, width: int) -> np.ndarray:
    padding = [(0, 0)] * (ids.ndim - 1) + [(0, width - ids.shape[-1])]
    return np.pad(ids, padding, constant_values=-1)
