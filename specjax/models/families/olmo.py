"""OLMo 2 and 3: norms after each block and none before, and queries normed over all heads."""

import functools
from dataclasses import replace

from specjax.models.config import Config
from specjax.models.families import llama, names
from specjax.models.families.family import Fields
from specjax.models.families.rotary import read_both_rotaries

_NAMES = names.LLAMA | {
    "attention_post_norm": "post_attention_layernorm.weight",
    "mlp_post_norm": "post_feedforward_layernorm.weight",
}
_PERIOD, _THETA = 4, 5e5
"""By default OLMo 3 has full attention in every fourth layer, and this rotary base."""


def read_olmo2(fields: Fields) -> Config:
    config = llama.read_body(fields.with_defaults({"rms_norm_eps": 1e-5}))
    bias = fields.flag("attention_bias", False)
    config = replace(config, pre_norms=False, post_norms=True, qk_norm=True, joint_qk_norm=True)
    return replace(config, qkv_bias=bias, output_bias=bias)


def read_olmo3(fields: Fields) -> Config:
    fields = fields.with_defaults({"sliding_window": 4096})
    config = read_olmo2(fields.updated({"rope_scaling": None, "rope_parameters": None}))
    theta = fields.get("rope_theta", _THETA)
    full, local = read_both_rotaries(fields, config.head_size, theta, theta)
    window = fields.window("sliding_window") or config.context_length
    windows = llama.read_windows(fields, window, lambda i: (i + 1) % _PERIOD > 0)
    return replace(config, rotary=full, window_rotary=local, windows=windows)


OLMO_2 = llama.FAMILY._replace(
    config=read_olmo2, sources=functools.partial(names.sources, names=_NAMES)
)
OLMO_3 = OLMO_2._replace(config=read_olmo3, layer_fields=llama.typed_layer_fields)
