"""Chooses a fused attention kernel, and checks it on the user's hardware before it is trusted."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from specjax.errors import OptionError
from specjax.machine import Device
from specjax.ops import cudnn, hopper, paged
from specjax.ops.attention import empty_cache
from specjax.ops.block import PADDING, Block
from specjax.ops.caches import CacheShape, KeyValues, LayerCache
from specjax.ops.definition import Attention
from specjax.ops.trial import failure_of, quick_jit

DEFAULTS = {"gpu": "cudnn", "tpu": "pallas"}
KERNELS = {"pallas": paged, "cudnn": cudnn, "hopper": hopper}

TOLERANCE = 0.05
"""For inputs of unit variance. Rounding to bfloat16 gives up to 0.02; a wrong mask gives over 1."""

_TILE, _BLOCK, _WINDOW = 128, 5, 70
"""In the trial: the kernels' tile of keys, the tokens of a round's pass, and a stand-in for a
model's window, which would be longer than the whole trial."""


class Shape(NamedTuple):
    """A model's attention on one device."""

    heads: int
    kv_heads: int
    size: int
    dtype: str
    cap: float | None = None
    windows: tuple[int | None, ...] = (None,)
    sinks: bool = False


def choose(asked: str | None, shape: Shape, device: Device, name: str) -> str | None:
    """The kernel for a model, or None for plain attention.

    A default that fails its check gives a warning, and one that was asked for gives an error.
    """
    kernel = asked or DEFAULTS.get(device.platform)
    if kernel is None or kernel == "xla":
        return None
    unsuited = why_unsuited(kernel, shape, device)
    runs_here = not unsuited and (kernel != "pallas" or device.platform == "tpu")
    fault = _trial_failure(kernel, shape, device) if runs_here else None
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


def why_unsuited(kernel: str, shape: Shape, device: Device) -> str | None:
    """Why a kernel is known not to suit, without running it."""
    if shape.sinks:
        return "it has no attention sinks"
    return KERNELS[kernel].why_unsuited(device, shape.size, shape.dtype, shape.cap)


@functools.cache
def _trial_failure(kernel: str, shape: Shape, device: Device) -> str | None:
    tiles = 1 if kernel == "pallas" else 4  # so that a GPU reads the cache in several splits
    return failure_of(lambda: largest_error(kernel, shape, device, tiles), TOLERANCE)


def largest_error(
    kernel: str, shape: Shape, device: Device, tiles: int = 1, platform: str | None = None
) -> float:
    """How far a kernel is from the definition, over a prompt, a block and a lone token.

    The rows are ragged, and one is idle. The block rolls back, crosses the end of some `tiles` of
    keys, and has NaN in its last token, which must show there and nowhere else. With `platform`,
    the cache has that platform's format and not the device's.
    """
    random, errors, platform = np.random.default_rng(0), [], platform or device.platform
    starts, ids = np.array([[tiles * _TILE - 2], [1], [PADDING]]), np.arange(tiles * _TILE + 16)
    prompt = np.where(ids < [[len(ids)], [1], [7]], ids, PADDING)
    passes = [np.minimum(x, PADDING) for x in (prompt, starts + np.arange(_BLOCK), starts + 2)]
    width = (shape.heads + 2 * shape.kv_heads) * shape.size
    inputs = [(random.standard_normal((*at.shape, width), np.float32), at) for at in passes]
    inputs[1][0][:, -1] = np.nan
    for window in dict.fromkeys(window and _WINDOW for window in shape.windows):
        how = Attention(shape.size**-0.5, window=window, cap=shape.cap)
        cache = CacheShape(len(starts), shape.kv_heads, 4 * tiles * _TILE, shape.size, shape.dtype)
        tried = functools.partial(empty_cache, cache, kernel, platform)
        definition = functools.partial(KeyValues.empty, cache._replace(dtype="float32"))
        found, expected = (_run(empty, how, device, inputs) for empty in (tried, definition))
        gaps = np.where(np.isnan(found) & np.isnan(expected), 0, np.abs(found - expected))
        errors.append(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())
    return float(max(errors))


def _run(
    empty: Callable[[], LayerCache], how: Attention, device: Device, inputs: PyTree
) -> np.ndarray:
    """What the live tokens get from passes over one cache, each a pair of `qkv` and positions."""

    def in_turn(inputs: PyTree) -> jax.Array:
        cache, results = empty(), []
        for qkv, at in inputs:
            attended, cache = cache.attend(qkv, Block(jnp.zeros_like(at), at), how)
            results.append(attended)
        return jnp.concatenate(results, 1)

    live = np.concatenate([at < PADDING for _, at in inputs], 1)
    return np.asarray(quick_jit(in_turn, device)(jax.device_put(inputs, device)))[live]
