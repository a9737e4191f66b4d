"""cuDNN's flash attention, as an operation that all of JAX's transformations accept.

A GPU's model uses it by default, and must still be one that can be differentiated, mapped and
exported. JAX's own binding refuses some of those with a mask, so they take XLA's implementation.
"""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool, Float, Int, PyTree

from specjax.ops import flash_decoding


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def flash_attention(
    scale: float,
    queries: Float[Array, "batch tokens heads size"],
    keys: Float[Array, "batch capacity kv_heads size"],
    values: Float[Array, "batch capacity kv_heads size"],
    lengths: Int[Array, " batch"],
    mask: Bool[Array, "#batch 1 tokens capacity"] | None,
) -> Float[Array, "batch tokens heads size"]:
    """Attends to the keys that lie within each row's length and that the mask shows."""
    arrays = queries, keys, values, lengths, *([] if mask is None else [mask])
    if queries.dtype == jnp.float32:  # a model that was cast after it was loaded
        return _attention("xla", scale, *arrays)
    # Traced here and not when it is lowered, since JAX must see that it needs to know its devices.
    is_round = mask is not None and queries.shape[1] <= flash_decoding.MOST_QUERIES
    attend = flash_decoding.attend if is_round else functools.partial(_attention, "cudnn")
    fused = jax.make_jaxpr(functools.partial(attend, scale))(*arrays)
    return _FLASH.bind(*arrays, scale=scale, fused=fused)


def _attention(implementation: Literal["xla", "cudnn"], scale: float, *arrays: Array) -> Array:
    """`arrays` are those of `flash_attention`. The mask may be left out."""
    queries, keys, values, lengths, *mask = arrays
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=mask[0] if mask else None,
        scale=scale,
        query_seq_lengths=jnp.full_like(lengths, queries.shape[1]),
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )


def _lower(
    context: mlir.LoweringRuleContext, *arrays: mlir.ir.Value, scale: float, fused: ClosedJaxpr
) -> Sequence[mlir.ir.Value]:
    def attend(*arrays: Array) -> Array:
        if context.module_context.lowering_parameters.for_export:
            return _attention("xla", scale, *arrays)
        return jaxpr_as_fun(fused)(*arrays)[0]

    return mlir.lower_fun(attend, multiple_results=False)(context, *arrays)


def _map(
    arrays: Sequence[Array], axes: Sequence[int], scale: float, **_: object
) -> tuple[Array, int]:
    return jax.vmap(functools.partial(_attention, "xla", scale), tuple(axes))(*arrays), 0


@flash_attention.defjvp
def _differentiate(scale: float, arrays: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    def attend(*qkv: Array) -> Array:
        return _attention("xla", scale, *qkv, *arrays[3:])

    return jax.jvp(attend, arrays[:3], tangents[:3])


_FLASH = Primitive("flash_attention")
_FLASH.def_abstract_eval(lambda queries, *_, **__: queries)
_FLASH.def_impl(jax.jit(_FLASH.bind, static_argnames=("scale", "fused")))
mlir.register_lowering(_FLASH, _lower)
batching.primitive_batchers[_FLASH] = _map
