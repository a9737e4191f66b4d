"""Gated DeltaNet, as Qwen3.5 has it in three layers of four."""

import jax
import jax.numpy as jnp
from flax import nnx

from specjax import ops
from specjax.models import parts
from specjax.models.config import Config
from specjax.models.modules import Affine, Linear, Live, Norm, States, Weights, apart
from specjax.ops.block import Positions
from specjax.ops.delta_rule import delta_rule, with_delta_rule
from specjax.ops.pointwise import Fused
from specjax.ops.replay import Recurrence


class DeltaNet(nnx.Module):
    """A short convolution gives the queries, keys and values. The output is normed and gated."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self.config = config
        self.expand = Linear(weights, f"{name}.expand")
        self.rates = Linear(weights, f"{name}.rates")
        self.convolution = Affine(weights, f"{name}.convolution")
        self.log_decay = Affine(weights, f"{name}.log_decay")
        self.step_bias = Affine(weights, f"{name}.step_bias")
        self.head_norm = Norm(weights, f"{name}.head_norm")
        self.contract = Linear(weights, f"{name}.contract")

    @staticmethod
    def empty(config: Config, batch: int, backend: str) -> Recurrence:
        sizes = config.recurrent
        assert isinstance(sizes, parts.DeltaNet)
        state = Recurrence.empty(batch, sizes.channels, sizes.taps, backend)
        heads = sizes.key_heads, sizes.value_heads
        return with_delta_rule(state, *heads, sizes.key_size, sizes.value_size)

    def __call__(
        self, x: States, norm: ops.Norm | None, positions: Positions, live: Live, state: Recurrence
    ) -> tuple[States, Recurrence]:
        x, for_rates = apart(x, 2)
        qkv, gates = jnp.split(self.expand(x, live, Fused(norm)), [state.inputs.shape[-1]], -1)
        qkv, plan, state = state.convolve(qkv, self.convolution.value, positions)
        strengths, steps = jnp.split(self.rates(for_rates, live, Fused(norm)), 2, -1)
        steps = jax.nn.softplus(steps + self.step_bias.value[None, None])
        log_decays = -jnp.exp(self.log_decay.value)[None, None] * steps
        inputs = jnp.concatenate([jax.nn.silu(qkv), log_decays, jax.nn.sigmoid(strengths)], -1)
        head_norm = self.head_norm.operation(self.config)
        read, state = delta_rule(state, inputs, positions, plan, head_norm)
        gated = jnp.concatenate([gates, read], -1)
        return self.contract(gated, live, Fused("swiglu", residual=x)), state
