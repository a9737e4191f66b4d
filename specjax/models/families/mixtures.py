"""What the configs of all mixtures of experts have in common."""

from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families.family import Fields
from specjax.models.parts import Experts

MOST_EXPERTS = 2048
"""Four times what the largest published models have in a layer."""


def read_experts(fields: Fields, width: str) -> Experts:
    """`width` names the field that has an expert's. The count goes by either of two names."""
    name = "num_local_experts" if fields.get("num_experts") is None else "num_experts"
    count = fields.count(name, most=MOST_EXPERTS)
    if (chosen := fields.count("num_experts_per_tok")) > count:
        fields.refuse("num_experts_per_tok", f"a layer has only {count} experts")
    return Experts(count, chosen, fields.count(width))


def with_experts(config: Config, experts: Experts, shared: int = 0) -> Config:
    """`shared` is the width of a shared expert, which is then the config's `mlp_width`.

    With neither that nor a dense layer, it is the width of the experts that one token uses.
    """
    width = config.mlp_width if experts.dense_layers else shared or experts.chosen * experts.width
    return replace(config, mlp_width=width, experts=replace(experts, shared=shared > 0))
