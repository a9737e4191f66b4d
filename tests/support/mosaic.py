"""Runs the Hopper kernel's own code on a CPU, over JAX's mutable arrays.

Pallas's interpreter lacks operations that it uses. Here programs run in turn and copies end at
once, so this checks indices and arithmetic, and not barriers. Unwritten memory holds NaN.
"""

import contextlib
import math
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.state import TransformedRef
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu

from tests.support.accelerators import gpu

_WITHOUT_EFFECT = "barrier_wait", "commit_smem", "wait_smem_to_gmem"


@contextlib.contextmanager
def mosaic():
    """As `gpu`, with a stand-in for Mosaic GPU too."""
    indices = {}

    def kernel(body, *, out_type, scratch_types, grid, grid_names, **_):
        def call(*inputs):
            given, out = jax.tree.map(jax.new_ref, inputs), jax.tree.map(_unwritten, out_type)

            @pallas.loop(0, math.prod(grid))
            def _(program):
                indices.update(zip(grid_names, jnp.unravel_index(program, grid), strict=True))
                scratch = jax.tree.map(_unwritten, scratch_types)
                body(*given, *out, *scratch)

            return jax.tree.map(lambda ref: ref[...], out)

        return call

    operations = dict.fromkeys(_WITHOUT_EFFECT, lambda *_: None) | {
        "kernel": kernel,
        "SMEM": lambda shape, dtype, **_: jax.ShapeDtypeStruct(shape, dtype),
        "Barrier": lambda num_barriers=1, **_: jax.ShapeDtypeStruct([num_barriers], "int32"),
        "ACC": lambda shape, dtype: jax.new_ref(jnp.zeros(shape, dtype)),
        "copy_gmem_to_smem": _copy,
        "copy_smem_to_gmem": _copy,
        "wgmma": _multiply,
        "layout_cast": lambda x, _: x,
    }
    with (
        gpu(),
        mock.patch.multiple(mosaic_gpu, **operations),
        mock.patch.object(pallas, "run_scoped", lambda body, sums: body(sums)),
        mock.patch("jax.lax.axis_index", indices.get),
        mock.patch.object(
            TransformedRef, "transpose", lambda ref, order: ref[...].transpose(order)
        ),
    ):
        yield


def _unwritten(like):
    floats = jnp.issubdtype(like.dtype, jnp.floating)
    return jax.new_ref(jnp.full(like.shape, jnp.nan if floats else 99, like.dtype))


def _copy(source, destination, barrier=None):
    destination[...] = source[...]


def _multiply(sums, left, right):
    sums[...] += left[...].astype(sums.dtype) @ right[...].astype(sums.dtype)
