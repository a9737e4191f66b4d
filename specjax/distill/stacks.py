"""Like layers as one stack, so that a training step compiles one layer and loops over them.

A stack's weights are named "stacks.N.part", where N is its first layer, and lead with the layers.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, PyTree

from specjax import ops
from specjax.models.config import Config
from specjax.models.decoder import Layer
from specjax.models.modules import States
from specjax.ops.linear import multiply
from specjax.ops.weights import Matrix
from specjax.pytrees import pytree

_PRODUCT = "product"
_KEEP_PRODUCTS = jax.checkpoint_policies.save_only_these_names(_PRODUCT)
"""Attention's scores and all pointwise work cost less to compute again than to store and read."""


@pytree
class _Kept(Matrix):
    """A matrix whose products are marked as worth keeping for the backward pass."""

    matrix: Array | Matrix
    remat: bool = field(metadata={"static": True})

    def multiply(self, x: Array) -> Array:
        """A bfloat16 matrix's products are rounded to its type, which halves what is stored."""
        if isinstance(self.matrix, Matrix) or self.matrix.dtype != jnp.bfloat16:
            return checkpoint_name(multiply(x, self.matrix), _PRODUCT)
        product = jnp.einsum("...i,oi->...o", x.astype(self.matrix.dtype), self.matrix)
        # Without a barrier, XLA on a GPU multiplies once to use the product and once to keep it.
        product = product if self.remat else jax.lax.optimization_barrier(product)
        return checkpoint_name(product, _PRODUCT).astype(jnp.float32)


def like_layers(config: Config, boundary: int = 0) -> list[range]:
    """The runs of consecutive layers of one kind. None crosses the layer `boundary`."""
    runs = itertools.groupby(range(config.layers), lambda i: (config.kind(i), i < boundary))
    return [range(run[0], run[-1] + 1) for run in (list(layers) for _, layers in runs)]


def stacked(
    weights: Mapping[str, PyTree], runs: Sequence[range], stack: Callable[..., PyTree] = jnp.stack
) -> dict[str, PyTree]:
    """The weights with each run of layers as a stack. Those that are stacked already stay so."""
    result = {name: w for name, w in weights.items() if not name.startswith("layers.")}
    for run in runs:
        for part in _within(weights, f"layers.{run.start}."):
            each = (weights[f"layers.{layer}.{part}"] for layer in run)
            result[f"stacks.{run.start}.{part}"] = jax.tree.map(lambda *x: stack(x), *each)
    return result


def unstacked(weights: Mapping[str, PyTree], runs: Sequence[range]) -> dict[str, PyTree]:
    """The inverse of `stacked`, for plain arrays."""
    result = {name: w for name, w in weights.items() if not name.startswith("stacks.")}
    for run in runs:
        for part, stack in _within(weights, f"stacks.{run.start}.").items():
            result |= {f"layers.{layer}.{part}": w for layer, w in zip(run, stack, strict=True)}
    return result


def is_matrix(name: str, weight: Array) -> bool:
    """Whether a weight is a matrix or a stack of them, and not a norm's scale or a bias."""
    return len(weight.shape) - name.startswith("stacks.") > 1


def through_layers(
    config: Config,
    weights: Mapping[str, PyTree],
    runs: Sequence[range],
    x: States,
    block: ops.Block,
    segments: ops.Segments,
    remat: bool,
) -> States:
    """The residual stream after the last layer. With `remat`, only each layer's input is kept."""

    def layer(index: int, x: States, own: Mapping[str, PyTree]) -> tuple[States, None]:
        own = {
            part: _Kept(w, remat) if isinstance(w, Matrix) or w.ndim > 1 else w
            for part, w in own.items()
        }
        module = Layer(config, {f"layers.{index}.{part}": w for part, w in own.items()}, index)
        return module(x, block, block.positions < ops.PADDING, segments)[0], None

    policy = None if remat else _KEEP_PRODUCTS
    for run in runs:
        body = jax.checkpoint(functools.partial(layer, run.start), prevent_cse=False, policy=policy)
        x, _ = jax.lax.scan(body, x, _within(weights, f"stacks.{run.start}."))
    return x


def _within(weights: Mapping[str, PyTree], prefix: str) -> dict[str, PyTree]:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
