"""A mixture of experts, and the shared expert beside them if there is one."""

import jax
from flax import nnx

from specjax import ops
from specjax.models.config import Config
from specjax.models.modules import Affine, Linear, Live, States, Weights, apart
from specjax.ops import experts
from specjax.ops.pointwise import Fused


class Mixture(nnx.Module):
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        assert config.experts is not None
        self.config, self.sizes = config, config.experts
        self.router = Linear(weights, f"{name}.router")
        self.experts_up = Affine(weights, f"{name}.experts_up")
        self.experts_down = Affine(weights, f"{name}.experts_down")
        self.up = Linear(weights, f"{name}.up") if self.sizes.shared else None
        self.down = Linear(weights, f"{name}.down") if self.sizes.shared else None
        is_gated = self.sizes.shared_gate
        self.shared_gate = Linear(weights, f"{name}.shared_gate") if is_gated else None

    def __call__(self, x: States, norm: ops.Norm, live: Live) -> States:
        """The residual stream with the experts' outputs added."""
        config, sizes = self.config, self.sizes
        how = experts.Mixture(
            up=self.experts_up.value,
            down=self.experts_down.value,
            chosen=sizes.chosen,
            normalized=sizes.normalized,
            norm=norm,
            activation=config.activation,
            gain=config.residual_scale,
            up_bias=self.experts_up.offset,
            down_bias=self.experts_down.offset,
        )
        x, for_router = apart(x, 2)
        logits = self.router(for_router, live, Fused(norm))
        return experts.mixture(how, x, logits, live, self._with_shared(x, norm, live))

    def _with_shared(self, x: States, norm: ops.Norm, live: Live) -> States:
        if self.up is None or self.down is None:
            return x
        x, for_gate = apart(x, 2)
        hidden = self.up(x, live, Fused(norm))
        around = Fused(self.config.activation, gain=self.config.residual_scale)
        if self.shared_gate is None:
            return self.down(hidden, live, around._replace(residual=x))
        gate = jax.nn.sigmoid(self.shared_gate(for_gate, live, Fused(norm)))
        return x + gate * self.down(hidden, live, around)
