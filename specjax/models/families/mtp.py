"""Qwen3.5's MTP layer: the tensors `mtp.*` in its target's checkpoint, or in a folder alone."""

from dataclasses import replace
from typing import Any

from specjax.models.config import TARGET_FINGERPRINT, Config
from specjax.models.families import qwen3_5
from specjax.models.families.family import Family, Fields, Source
from specjax.models.heads.mtp import MtpConfig

PREFIX = "mtp."
TARGETS = {"qwen3_5_text": qwen3_5.DENSE, "qwen3_5_moe_text": qwen3_5.MIXTURE}

_ARCHITECTURES, _MADE_FOR = ["Qwen3_5MTP"], "specjax_target_name"


def recognise(fields: Fields) -> Family | None:
    return FAMILY if fields.get("architectures") == _ARCHITECTURES else None


def fields_alone(target: Fields, config: MtpConfig) -> dict[str, Any]:
    """The config.json of a folder that holds only the layer: its target's, marked as that."""
    origin = {_MADE_FOR: config.made_for, TARGET_FINGERPRINT: config.target_fingerprint}
    own = {"architectures": _ARCHITECTURES, "quantization_config": None}
    return target.values | own | origin


def _read(fields: Fields) -> MtpConfig:
    target = TARGETS[fields.choice("model_type", *TARGETS)].config(fields)
    fields.choice("mtp_num_hidden_layers", 1)
    fields.choice("mtp_use_dedicated_embeddings", False)
    return MtpConfig(
        **vars(replace(target, layers=1, recurrent=None, recurrent_layers=(), tied=False)),
        draft_vocab=target.vocab_size,
        target_width=target.width,
        features=(target.layers,),
        made_for=fields.optional(fields.text, _MADE_FOR),
        target_fingerprint=fields.optional(fields.text, TARGET_FINGERPRINT),
    )


def _sources(config: Config) -> dict[str, Source]:
    table = qwen3_5.sources(config) | {
        "fc.weight": Source({"fc.weight": config.weight_shape("fc")}),
        "token_norm.weight": Source({"pre_fc_norm_embedding.weight": (config.width,)}, offset=1),
        "state_norm.weight": Source({"pre_fc_norm_hidden.weight": (config.width,)}, offset=1),
    }
    del table["embedding.weight"]
    return table


FAMILY = qwen3_5.DENSE._replace(
    config=_read, sources=_sources, prefix=r"mtp\.", body=PREFIX, unused=r"(?!mtp\.).*"
)
