"""DFlash2: DFlash with short convolutions along the block, and a selector.

The selector keeps each slot's likeliest few tokens, and scores each against the token before. That
needs no product over the vocabulary, as DSpark's Markov head does.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax import ops
from specjax.models.decoder import LayerOutput
from specjax.models.heads import dflash
from specjax.models.heads.dflash import BlockLayer, DflashConfig, Logits
from specjax.models.modules import Affine, Linear, Live, Norm, States, Weights
from specjax.ops.block import Block, Tokens
from specjax.ops.caches import LayerCache
from specjax.ops.pointwise import Fused
from specjax.ops.unrolled import delayed

_PASSED_OVER = 1e3
"""What a token that is no candidate loses of its logit. It then has no probability, unless a
constraint forbids every candidate."""

Kernel = Float[Array, "batch tokens taps width"]


@dataclass(frozen=True, kw_only=True)
class Dflash2Config(DflashConfig):
    title = "a DFlash2 drafter"

    taps: int
    group: int
    """How many channels share the part of a tap's coefficient that depends on the row."""
    selector_rank: int
    candidates: int

    def weight_shape(self, module: str) -> tuple[int, ...]:
        return {
            "base": (2 * self.taps * self.width,),
            "dynamic": (2 * self.taps * self.width // self.group, self.width),
            "predecessors": (self.vocab_size, self.selector_rank),
            "successors": (self.vocab_size, self.selector_rank),
            "selector": (self.selector_rank, self.width),
        }.get(module) or super().weight_shape(module)

    def network(self, weights: Weights) -> "Network":
        return Network(self, weights)


class Convolutions(nnx.Module):
    """The two causal convolutions around attention or an MLP."""

    def __init__(self, config: Dflash2Config, weights: Weights, name: str) -> None:
        self.config = config
        self.base = Affine(weights, f"{name}.base")
        self.dynamic = Linear(weights, f"{name}.dynamic")

    def enter(self, x: States, norm: Norm | None, live: Live) -> tuple[States, Kernel]:
        """The normed and convolved input, and the kernel for the output. The input sets both."""
        assert norm is not None
        config = self.config
        x = ops.normalize(norm.operation(config), x, self.dynamic.value)
        dynamic = self.dynamic(x, live, Fused()).repeat(config.group, -1)
        kernels = (self.base.value[None, None] + dynamic).reshape(*live.shape, 2, config.taps, -1)
        return convolve(x, kernels[:, :, 0]), kernels[:, :, 1]


def convolve(x: States, kernel: Kernel) -> States:
    """Rows before the block count as zero."""
    first, *rest = (kernel[:, :, tap] * delayed(x, tap) for tap in range(kernel.shape[2]))
    return sum(rest, first)


class ConvolvedLayer(BlockLayer):
    def __init__(self, config: Dflash2Config, weights: Weights, index: int) -> None:
        super().__init__(config, weights, index)
        self.attention_conv = Convolutions(config, weights, f"layers.{index}.attention_conv")
        self.mlp_conv = Convolutions(config, weights, f"layers.{index}.mlp_conv")

    def draft(self, x: States, block: Block, live: Live, cache: LayerCache) -> LayerOutput:
        inner, kernel = self.attention_conv.enter(x, self.attention_norm, live)
        qkv = self._projections(inner, live, Fused())
        attended, cache = self.attend(qkv, block, cache, self.lending(qkv))
        x += convolve(self.output(attended, live, Fused()), kernel)
        inner, kernel = self.mlp_conv.enter(x, self.mlp_norm, live)
        inner = self.down(self.up(inner, live, Fused()), live, Fused(self.config.activation))
        return x + convolve(inner, kernel), cache


class Network(dflash.Network):
    layer_type = ConvolvedLayer

    def __init__(self, config: Dflash2Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.candidates = config.candidates
        self.selector = Linear(weights, "selector")

    def after(self, previous: Tokens, states: States, logits: Logits, live: Live) -> Logits:
        """A candidate y gains the sum over r of A[previous, r] (P state)[r] S[y, r]."""
        scores, chosen = jax.lax.top_k(logits, self.candidates)
        query = self.predecessors.take(previous) * self.selector(states, live, Fused())
        scores += (query[:, :, None] * self.successors.take(chosen)).sum(-1)
        return jnp.put_along_axis(logits - _PASSED_OVER, chosen, scores, -1, inplace=False)
