"""SmolLM3: Llama with no position embedding in every fourth layer."""

from dataclasses import replace
from typing import Any

from specjax.models.config import Config
from specjax.models.families import llama
from specjax.models.families.family import Fields

_DEFAULTS = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6}
_DEFAULTS |= {"tie_word_embeddings": True}


def read_config(fields: Fields) -> Config:
    config = llama.read_config(fields := fields.with_defaults(_DEFAULTS))
    period, layers = fields.count("no_rope_layer_interval", 4), range(config.layers)
    # In spite of its name, it has a 1 for each layer that is rotated.
    rotated = fields.layers("no_rope_layers") or [(i + 1) % period for i in layers]
    if len(rotated) < config.layers:
        fields.refuse("no_rope_layers", f"it must have an entry for each of {config.layers} layers")
    window, slides = fields.window("sliding_window"), fields.flag("use_sliding_window", False)
    windows = llama.read_windows(fields, window, lambda i: slides and not rotated[i])
    unrotated = tuple(i for i in layers if not rotated[i])
    return replace(config, windows=windows, unrotated_layers=unrotated)


def _layer_fields(config: Config) -> dict[str, Any]:
    rotated = [int(i not in config.unrotated_layers) for i in range(config.layers)]
    return llama.typed_layer_fields(config) | {"no_rope_layers": rotated}


FAMILY = llama.FAMILY._replace(config=read_config, layer_fields=_layer_fields)
