"""A linear layer, together with the norm or activation before it and the norm and residual after.

They are one operation so that a decoder layer is five calls to the CPU kernels, and so that no
reduction is left to XLA, whose sums differ in their last bit between one row and several.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax.mesh import MODEL
from specjax.ops import native, xla
from specjax.ops.pointwise import GATED, Activation, Norm, apply
from specjax.ops.weights import Packed, Quantized, SomeInputs, SomeOutputs, Weight

_PROLOGUES = (None, "rms", "layer", "swiglu", "gelu", "geglu")  # Prologue in kernels.h


def linear(
    x: Float[Array, "*rows features"],
    weight: Weight | SomeInputs | SomeOutputs,
    *,
    live: Bool[Array, "*rows"],
    before: Norm | Activation | None = None,
    bias: Float[Array, " outputs"] | None = None,
    after: Norm | None = None,
    residual: Float[Array, "*rows outputs"] | None = None,
) -> Float[Array, "*rows outputs"]:
    """residual + after(before(x) @ weight.T + bias), in float32.

    Rows that are not live cost the kernels nothing, and their results are unspecified.
    """
    if isinstance(weight, Packed):
        return _native_linear(x, weight, live, before, bias, after, residual)
    y = _multiply(apply(before, x), weight)
    if bias is not None:
        y += jnp.broadcast_to(bias.astype(y.dtype), y.shape)
    return apply(after, y) if residual is None else residual + apply(after, y)


def _multiply(x: Array, weight: Array | Quantized | SomeInputs | SomeOutputs) -> Array:
    if isinstance(weight, SomeInputs):
        return jax.lax.psum(xla.multiply(x, weight.part), MODEL)
    if isinstance(weight, SomeOutputs):
        y = jax.lax.all_gather(xla.multiply(x, weight.part), MODEL, axis=x.ndim - 1, tiled=True)
        return y[..., : weight.outputs]
    return xla.multiply(x, weight)


def take_rows(weight: Weight | SomeOutputs, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
    """An embedding lookup, in float32. Ids outside the matrix are clipped."""
    if isinstance(weight, SomeOutputs):
        owner, row = jnp.divmod(ids.clip(0, weight.outputs - 1), weight.part.shape[0])
        mine = (owner == jax.lax.axis_index(MODEL))[..., None]
        return jax.lax.psum(jnp.where(mine, take_rows(weight.part, row), 0), MODEL)
    if isinstance(weight, Packed):
        outputs, inputs = weight.shape
        result = jax.ShapeDtypeStruct((*ids.shape, inputs), jnp.float32)
        return jax.ffi.ffi_call("specjax_take_rows", result, vmap_method="sequential")(
            ids.astype(jnp.int32),
            weight.panels,
            native.operand(weight.scales),
            isa=weight.isa,
            format=native.format_code(weight.panels.dtype),
            outputs=np.int64(outputs),
        )
    if isinstance(weight, Quantized):
        return take_rows(weight.values, ids) * take_rows(weight.scales[:, None], ids)
    return xla.take(weight, ids).astype(jnp.float32)


def _native_linear(
    x: Array,
    weight: Packed,
    live: Array,
    before: Norm | Activation | None,
    bias: Array | None,
    after: Norm | None,
    residual: Array | None,
) -> Array:
    outputs, inputs = weight.shape
    norm = before if isinstance(before, Norm) else None
    prologue = before.kind if isinstance(before, Norm) else before
    norm_scale, norm_bias = (norm.scale, norm.bias) if norm else (None, None)
    after_scale, after_epsilon = native.rms_operands(after)
    native.check_shapes(
        (x, (*live.shape, 2 * inputs if prologue in GATED else inputs)),
        (norm_scale, (inputs,)),
        (norm_bias, (inputs,)),
        (bias, (outputs,)),
        (after_scale, (outputs,)),
        (residual, (*live.shape, outputs)),
    )
    result = jax.ShapeDtypeStruct((*live.shape, outputs), jnp.float32)
    return jax.ffi.ffi_call("specjax_linear", result, vmap_method="sequential")(
        native.operand(x),
        live,
        weight.panels,
        *map(native.operand, (weight.scales, norm_scale, norm_bias, bias, after_scale, residual)),
        isa=weight.isa,
        format=native.format_code(weight.panels.dtype),
        inputs=np.int64(inputs),
        prologue=np.int32(_PROLOGUES.index(prologue)),
        epsilon=np.float32(norm.epsilon if norm else 0),
        after_epsilon=after_epsilon,
    )


def unpack(weight: Weight, stride: int = 1) -> Float[Array, "..."]:
    """A vector, or every `stride`-th row of a matrix in any format, as a new float32 array."""
    if len(weight.shape) == 1:
        return jnp.array(weight, jnp.float32)
    return take_rows(weight, jnp.arange(0, weight.shape[0], stride))
