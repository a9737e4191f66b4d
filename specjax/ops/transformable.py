"""A GPU's kernel as an operation that all of JAX's transformations accept.

A model uses its kernels by default, and must still be one that can be differentiated, mapped and
exported. The kernels refuse some of those, so there the plain definition takes their place.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

Function = Callable[..., Array]


def call(kernel: Function, definition: Function, *arguments: PyTree, alone: bool = False) -> Array:
    """`kernel(*arguments)`, of which `definition` is the meaning. Neither may close over an array.

    A kernel that runs only `alone` also gives way in a program for several devices.
    """
    arrays, structure = jax.tree.flatten(arguments)

    def flat(function: Function, *arrays: Array) -> Array:
        return function(*jax.tree.unflatten(structure, arrays))

    # Traced here and not when it is lowered, since JAX must see if it needs to know its devices.
    traced = jax.make_jaxpr(functools.partial(flat, kernel))(*arrays)
    plain = functools.partial(flat, definition)
    return _KERNEL.bind(*arrays, kernel=traced, definition=plain, alone=alone)


def _lower(
    context: mlir.LoweringRuleContext,
    *arrays: mlir.ir.Value,
    kernel: ClosedJaxpr,
    definition: Function,
    alone: bool,
) -> Sequence[mlir.ir.Value]:
    module = context.module_context
    shared = alone and getattr(module.axis_context, "num_devices", None) != 1
    if shared or module.lowering_parameters.for_export:
        return mlir.lower_fun(definition, multiple_results=False)(context, *arrays)
    return mlir.lower_fun(jaxpr_as_fun(kernel))(context, *arrays)


def _map(
    arrays: Sequence[Array], axes: Sequence[int], definition: Function, **_: object
) -> tuple[Array, int]:
    return jax.vmap(definition, tuple(axes))(*arrays), 0


def _differentiate(
    arrays: Sequence[Array], tangents: Sequence[PyTree], definition: Function, **_: object
) -> tuple[Array, Array]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def with_some(some: dict[int, Array]) -> Array:
        return definition(*(some.get(i, x) for i, x in enumerate(arrays)))

    return jax.jvp(with_some, [{i: arrays[i] for i in moving}], [moving])


_KERNEL = Primitive("gpu_kernel")
_KERNEL.def_abstract_eval(lambda *_, kernel, **__: kernel.out_avals[0])
_KERNEL.def_impl(lambda *arrays, definition, **_: definition(*arrays))
mlir.register_lowering(_KERNEL, _lower)
batching.primitive_batchers[_KERNEL] = _map
ad.primitive_jvps[_KERNEL] = _differentiate
