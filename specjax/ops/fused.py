"""Chooses a fused attention kernel, and checks it on the user's hardware before it is trusted."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.errors import OptionError
from specjax.ops import cudnn, paged
from specjax.ops.attention import LayerCache, attention, empty_cache
from specjax.ops.caches import KeyValues
from specjax.ops.heads import PADDING, Heads

DEFAULTS = {"gpu": "cudnn", "tpu": "pallas"}
_OBJECTIONS = {"cudnn": cudnn.objection, "pallas": paged.objection}

TOLERANCE = 0.05
"""For inputs of unit variance. Rounding to bfloat16 gives up to 0.02; a wrong mask gives over 1."""

_TILE, _BLOCK = 128, 5
_WINDOW = 70
"""Stands in for a model's window, which would be longer than this short trial."""


class Shape(NamedTuple):
    """A model's attention on one device."""

    heads: int
    kv_heads: int
    size: int
    dtype: str
    cap: float | None = None
    windows: tuple[int | None, ...] = (None,)


def choose(asked: str | None, shape: Shape, device: Any, name: str) -> str | None:
    """The kernel for a model, or None for plain attention.

    A default that fails its check gives a warning, and one that was asked for gives an error.
    """
    kernel = asked or DEFAULTS.get(device.platform)
    if kernel is None or kernel == "xla":
        return None
    unsuited = objection(kernel, shape, device)
    runs_here = not unsuited and kernel == DEFAULTS.get(device.platform)
    fault = _fault(kernel, shape, device) if runs_here else None
    if asked and (unsuited or fault):
        raise OptionError(
            f"{name} cannot use {kernel} attention here: {unsuited or fault}. Use xla."
        )
    if fault:
        warnings.warn(
            f"{name} is using plain attention, which is slower, since {kernel} does not work on "
            f"this {device.device_kind}: {fault}. Give attention='xla' to skip this check.",
            stacklevel=2,
        )
    return None if unsuited or fault else kernel


def objection(kernel: str, shape: Shape, device: Any) -> str | None:
    """Why a kernel is known not to suit, without running it."""
    return _OBJECTIONS[kernel](device, shape.size, shape.dtype, shape.cap)


@functools.cache
def _fault(kernel: str, shape: Shape, device: Any) -> str | None:
    try:
        with ThreadPoolExecutor(1) as aside:  # out of any `jax.jit` that is tracing `load`
            error = aside.submit(largest_error, kernel, shape, device).result()
    except Exception as failure:  # a missing library, a refused graph and a moved module all differ
        return f"{type(failure).__name__}: " + str(failure).strip().partition("\n")[0][:200]
    return None if error <= TOLERANCE else f"its results are off by {error:.2g}"


def largest_error(
    kernel: str, shape: Shape, device: Any, tiles: int = 1, platform: str | None = None
) -> float:
    """How far a kernel is from the definition, over a prompt, a block and a lone token.

    The rows are ragged, and one is idle. The block rolls back, crosses the end of some `tiles` of
    keys, and has NaN in its last slot, which must show there and nowhere else. `platform` asks for
    another's format of cache than the device's own.
    """
    random, errors, platform = np.random.default_rng(0), [], platform or device.platform
    starts, ids = np.array([[tiles * _TILE - 2], [1], [PADDING]]), np.arange(tiles * _TILE + 16)
    prompt = np.where(ids < [[len(ids)], [1], [7]], ids, PADDING)
    passes = [np.minimum(x, PADDING) for x in (prompt, starts + np.arange(_BLOCK), starts + 2)]
    width = (shape.heads + 2 * shape.kv_heads) * shape.size
    inputs = [(random.standard_normal((*at.shape, width), np.float32), at) for at in passes]
    inputs[1][0][:, -1] = np.nan
    for window in dict.fromkeys(window and _WINDOW for window in shape.windows):
        heads = Heads(shape.size**-0.5, window=window, cap=shape.cap)
        sizes = len(starts), shape.kv_heads, 4 * tiles * _TILE, shape.size
        tried = functools.partial(empty_cache, *sizes, shape.dtype, kernel, platform)
        definition = functools.partial(KeyValues.empty, *sizes, "float32", 1)
        found, expected = (_run(empty, heads, device, inputs) for empty in (tried, definition))
        gaps = np.where(np.isnan(found) & np.isnan(expected), 0, np.abs(found - expected))
        errors.append(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())
    return float(max(errors))


def _run(empty: Callable[[], LayerCache], heads: Heads, device: Any, inputs: Any) -> np.ndarray:
    @jax.jit
    def in_turn(inputs: Any) -> list[jax.Array]:
        cache, results = empty(), []
        for qkv, positions in inputs:
            mixed, cache = attention(qkv, positions, cache, heads)
            results.append(mixed)
        return results

    results = in_turn(jax.device_put(inputs, device))
    pairs = zip(results, inputs, strict=True)
    return np.concatenate([np.asarray(mixed)[at < PADDING] for mixed, (_, at) in pairs])
