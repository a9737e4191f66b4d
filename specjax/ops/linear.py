"""What can be done with a weight of any format: prepare it, multiply by it and read its rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.machine import default_device
from specjax.ops import xla
from specjax.ops.formats import FORMATS
from specjax.ops.packed import Arena, Packed
from specjax.ops.pointwise import Fused, Norm, apply
from specjax.ops.reordered import Reordered
from specjax.ops.weights import Matrix, Quantized, Weight, round_to


def prepare(
    rows: np.ndarray | list[np.ndarray],
    backend: str,
    quantize: str | type[Quantized] | None = None,
    arena: Arena | None = None,
) -> Weight:
    """Copies a matrix, or blocks of its rows with one dtype, into the format that a backend reads.

    `quantize` is one of `FORMATS`, or its name. The CPU kernels' weights are held in `arena`.
    """
    blocks, arena = rows if isinstance(rows, list) else [rows], arena or Arena(0)
    kind = FORMATS[quantize] if isinstance(quantize, str) else quantize
    if backend != "jax" and kind:
        return kind.pack_for_kernels(blocks, backend, arena)
    if backend != "jax":
        return Packed.pack(blocks, backend, arena, blocks[0].dtype)
    platform, dtype = default_device().platform, blocks[0].dtype
    matrix = _joined(blocks, dtype if kind else dtype_in_memory(dtype, backend, platform))
    # A CPU adopts the array, so there too each weight is written only once.
    return round_to(kind, matrix) if kind else jax.device_put(matrix, may_alias=True)


def _joined(blocks: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The blocks in one new array, which is aligned as XLA needs."""
    whole = Arena(0).empty((sum(map(len, blocks)), *blocks[0].shape[1:]), dtype)
    return np.concatenate(blocks, out=whole, casting="unsafe")


def dtype_in_memory(dtype: DTypeLike, backend: str, platform: str) -> np.dtype:
    """XLA's CPU backend would widen float16 weights for each product, so they are held wide."""
    slow = jnp.dtype(dtype) == jnp.float16 and backend == "jax" and platform == "cpu"
    return jnp.dtype(jnp.float32 if slow else dtype)


def linear(x: Array, weight: Weight | Matrix, live: Bool[Array, "*rows"], fused: Fused) -> Array:
    """x @ weight.T in float32, with the steps around it that `fused` has.

    Rows that are not `live` cost the CPU kernels nothing, and their results are unspecified.
    """
    if isinstance(weight, Reordered):
        x, fused = weight.operands(x, fused)
        return linear(x, weight.matrix, live, fused)
    if isinstance(weight, Packed):
        return weight.linear(x, live, fused)
    y = multiply(apply(fused.before, x), weight)
    if fused.bias is not None:
        y += jnp.broadcast_to(fused.bias.astype(y.dtype), y.shape)
    y = apply(fused.after, y if fused.gain in (None, 1) else fused.gain * y)
    return y if fused.residual is None else fused.residual + y


def normalize(norm: Norm, x: Array, like: Weight) -> Array:
    """A norm that no product can take in, on the back end of the weight `like`."""
    like = like.matrix if isinstance(like, Reordered) else like
    return like.normalize(norm, x) if isinstance(like, Packed) else apply(norm, x)


def multiply(x: Float[Array, "*rows inputs"], weight: Array | Matrix) -> Array:
    """x @ weight.T on plain JAX, in float32."""
    return weight.multiply(x) if isinstance(weight, Matrix) else xla.multiply(x, weight)


def take_rows(weight: Weight | Matrix, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
    """An embedding lookup, in float32. Ids outside the matrix are clipped."""
    if isinstance(weight, Reordered):
        return weight.restored(take_rows(weight.matrix, ids))
    if isinstance(weight, Matrix | Packed):
        return weight.take_rows(ids)
    return xla.take(weight, ids).astype(jnp.float32)


def unpack(weight: Weight, stride: int = 1) -> Float[Array, "..."]:
    """A vector, or every `stride`-th row of a matrix in any format, as a new float32 array."""
    if len(weight.shape) == 1:
        return jnp.array(weight, jnp.float32)
    return take_rows(weight, jnp.arange(0, weight.shape[0], stride))
