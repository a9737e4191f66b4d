"""LFM2's gated short convolution: out(C * convolution(B * x))."""

import jax.numpy as jnp
from flax import nnx

from specjax import ops
from specjax.models.config import Config
from specjax.models.modules import Affine, Linear, Live, States, Weights
from specjax.ops.block import Positions
from specjax.ops.pointwise import Fused
from specjax.ops.replay import Recurrence


class ShortConvolution(nnx.Module):
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self.expand = Linear(weights, f"{name}.expand")
        self.convolution = Affine(weights, f"{name}.convolution")
        self.contract = Linear(weights, f"{name}.contract")

    @staticmethod
    def empty(config: Config, batch: int, backend: str) -> Recurrence:
        assert config.recurrent is not None
        return Recurrence.empty(batch, config.width, config.recurrent.taps, backend)

    def __call__(
        self, x: States, norm: ops.Norm | None, positions: Positions, live: Live, state: Recurrence
    ) -> tuple[States, Recurrence]:
        b, c, inputs = jnp.split(self.expand(x, live, Fused(norm)), 3, -1)
        mixed, _, state = state.convolve(b * inputs, self.convolution.value, positions)
        return self.contract(c * mixed, live, Fused(residual=x)), state
