"""An option's value as a checked array of a fixed type. Traced values cannot be checked."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from specjax.errors import OptionError

Value = Any
"""An option: whatever a user gave until it is checked, and then a NumPy or a traced array."""

_INT_MAX = 2**31 - 1
_FLOAT_MAX = float(np.finfo(np.float32).max)
_STOP_BUCKET, _BIAS_BUCKET = 8, 64
"""The lists are padded to at least these lengths, so that the usual ones share a program."""


class Bias(NamedTuple):
    """Token ids and what to add to their logits. Negative ids are padding."""

    tokens: Value
    values: Value


def is_whole(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_whole(name: str, value: object, least: int) -> None:
    if not is_whole(value) or value < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r:.80}.")


def real(
    name: str, value: Value, wanted: str = "", allowed: Callable[[Value], Value] = np.isreal
) -> Value:
    if _traced(value):
        return jnp.asarray(value, jnp.float32)
    array = _array(value)
    finite = array.dtype.kind in "fiu" and np.all(np.abs(array) <= _FLOAT_MAX)
    if not finite or not np.all(allowed(array) & allowed(array.astype(np.float32))):
        raise OptionError(f"{name} must be a finite number{wanted}, not {value!r}.")
    return array.astype(np.float32)


def count(name: str, value: Value, least: int) -> Value:
    if _traced(value):
        return jnp.asarray(value, jnp.int32)
    array = _array(min(value, _INT_MAX) if is_whole(value) else value)
    if array.dtype.kind not in "iu" or np.any(array < least):
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return np.minimum(array.astype(np.int64), _INT_MAX).astype(np.int32)


def stop_tokens(value: Value) -> Value:
    if _traced(value):
        return jnp.atleast_1d(jnp.asarray(value, jnp.int32))
    array = np.atleast_1d(_array(value))
    if array.size and (array.dtype.kind not in "iu" or np.any(array > _INT_MAX)):
        raise OptionError(f"stop_tokens must be a list of token ids, not {value!r}.")
    return _bucketed(array.astype(np.int32), _STOP_BUCKET)


def bias(value: Value) -> Bias:
    if isinstance(value, Bias):
        return value
    if not isinstance(value := {} if value is None else value, Mapping):
        raise OptionError(f"logit_bias must be a dict from token ids to numbers, not {value!r}.")
    # JSON's keys are strings.
    value = {int(t) if isinstance(t, str) and t.isdecimal() else t: x for t, x in value.items()}
    for token, amount in value.items():
        if not (is_whole(token) and 0 <= token <= _INT_MAX):
            raise OptionError(f"The keys of logit_bias must be token ids, not {token!r}.")
        if not _traced(amount) and not _is_bias(_array(amount)):
            raise OptionError(f"logit_bias[{token}] must be finite or -inf, not {amount!r}.")
    tokens = _bucketed(np.array(list(value), np.int32), _BIAS_BUCKET)
    amounts = [*value.values(), *[0.0] * (len(tokens) - len(value))]
    with np.errstate(over="ignore"):
        return Bias(tokens, (jnp if _traced(amounts) else np).asarray(amounts, np.float32))


def pad(array: np.ndarray, width: int) -> np.ndarray:
    padding = [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]
    return np.pad(array, padding, constant_values=-1)


def _is_bias(amount: np.ndarray) -> bool:
    return amount.ndim == 0 and amount.dtype.kind in "fiu" and bool(amount <= _FLOAT_MAX)


def _bucketed(ids: np.ndarray, least: int) -> np.ndarray:
    """Padded to a power of two, so that a longer list seldom means a new shape."""
    return pad(ids, max(least, 1 << (ids.shape[-1] - 1).bit_length()))


def _traced(value: Value) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([_listed(value)]))


def _listed(value: Value) -> Value:
    return sorted(value, key=str) if isinstance(value, set | frozenset) else value


def _array(value: Value) -> np.ndarray:
    try:
        return np.asarray(_listed(value))
    except ValueError:  # ragged
        return np.asarray(None)
