"""DFlash, DSpark and DFlash2, as z-lab, DeepSpec and the `speculators` package store them.

The three name their tensors alike. Their configs differ in how they number the target's states, and
in which row of a block drafts which token.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from specjax.models.config import Config
from specjax.models.families import llama, names, qwen, speculators
from specjax.models.families.family import MOST_LAYERS, Family, Fields, Source
from specjax.models.families.speculators import LAYER, read_features, read_sizes
from specjax.models.families.unknown import refuse_unknown
from specjax.models.heads.dflash import DflashConfig
from specjax.models.heads.dflash2 import Dflash2Config
from specjax.models.naming import HEAD

_LARGEST_BLOCK = 256
"""Published blocks have up to 16 rows."""
_EMBEDDING = "embed_tokens.weight"
_Z_LAB, _DEEPSPEC = (["DFlashDraftModel"], ["DFlash2DraftModel"]), ["Qwen3DSparkModel"]
_SCALES = "input_embedding_scale output_multiplier final_logit_softcapping"
_SPECULATORS = "aux_hidden_state_layer_ids sliding_window_non_causal"


def recognise(fields: Fields) -> Family | None:
    if (kind := fields.get("speculators_model_type")) is not None:
        return SPECULATORS if kind in ("dflash", "dspark", "dflash2") else None
    if "DSpark" in str(listed := fields.get("architectures")):
        return DEEPSPEC
    return Z_LAB if listed in _Z_LAB or fields.get("dflash_config") is not None else None


def _read_z_lab(fields: Fields) -> DflashConfig:
    """A field in `dflash_config` takes the place of one beside it. Row 0 drafts nothing."""
    is_second = fields.choice("architectures", *_Z_LAB) == _Z_LAB[1]
    fields = fields.updated(fields.section("dflash_config"))
    if fields.get("is_causal") is None:
        fields = fields.updated({"is_causal": fields.get("causal")})
    if fields.get("target_layer_ids") is None:
        fields = fields.updated({"target_layer_ids": _usual_taps(fields)})
    config = _read_flat(fields.with_defaults({"block_size": 16}), from_anchor=False)
    return _with_selector(config, fields) if is_second else config


def _usual_taps(fields: Fields) -> list[int]:
    """One for each layer of the drafter, spread from the target's second to its third last."""
    depth, count = (fields.count(f"num_{x}_layers", most=MOST_LAYERS) for x in ("target", "hidden"))
    if count == 1:
        return [depth // 2]
    return [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)]


def _read_deepspec(fields: Fields) -> DflashConfig:
    """Every row drafts, in its DFlash checkpoints too, which have a `markov_rank` of 0.

    Other exporters' names for DSpark are refused, since they do not say which layout they have.
    """
    fields.choice("architectures", _DEEPSPEC)
    fields = fields.updated(fields.section("dflash_config"))
    config = _read_flat(fields, from_anchor=True)
    return _with_markov(config, fields)


def _read_flat(fields: Fields, from_anchor: bool) -> DflashConfig:
    """A Qwen3 config with the drafter's fields among its own. A tap is named by the layer left."""
    refuse_unknown(fields, LAYER, _SCALES, "is_causal")
    fields.choice("model_type", "qwen3")
    body = qwen.read_qwen3(fields.updated({"is_causal": None}))
    is_causal = fields.optional(lambda name: fields.flag(name, False), "is_causal")
    causal = [bool(body.window(i)) if is_causal is None else is_causal for i in range(body.layers)]
    features = read_features(fields, "target_layer_ids", offset=1)
    if features and fields.optional(fields.count, "num_target_layers") in features:
        fields.refuse("target_layer_ids", "the target's last layer cannot be among them")
    capped = fields.get("final_logit_softcapping")
    body = replace(
        body,
        embedding_scale=fields.number("input_embedding_scale", 1),
        logit_scale=fields.number("output_multiplier", 1),
        logit_cap=fields.number("final_logit_softcapping") if capped else None,
    )
    features = features or fields.refuse("target_layer_ids", "it must list layers of the target")
    return _read_backbone(fields, fields, body, features, causal, from_anchor)


def _read_speculators(fields: Fields) -> DflashConfig:
    """The defaults are those of that package's three classes. Its layers are always Qwen3's."""
    kind, taps = fields.get("speculators_model_type"), "aux_hidden_state_layer_ids"
    layer = speculators.layer_section(fields, _SPECULATORS)
    windows = llama.read_windows(layer, layer.window("sliding_window"), lambda _: False)
    body = replace(llama.read_config(layer), qk_norm=True, mlp_bias=False, windows=windows)
    slides_both_ways = fields.flag("sliding_window_non_causal", kind == "dflash2")
    causal = [bool(body.window(i)) and not slides_both_ways for i in range(body.layers)]
    features = read_features(fields, taps, 0) or fields.refuse(taps, "it must list some layers")
    fields = fields.with_defaults({"block_size": 8})
    config = _read_backbone(fields, layer, body, features, causal, kind == "dspark")
    config = replace(config, **speculators.read_origin(fields))
    if kind == "dspark":
        return _with_markov(config, fields.with_defaults({"markov_rank": 256}))
    usual = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256}
    fields = fields.with_defaults(usual | {"selector_top_k": 16})
    return _with_selector(config, fields) if kind == "dflash2" else config


def _read_backbone(
    fields: Fields,
    layer: Fields,
    body: Config,
    features: tuple[int, ...],
    causal: list[bool],
    from_anchor: bool,
) -> DflashConfig:
    """`from_anchor` is the format's layout, which holds unless the config names another."""
    from_anchor = fields.flag("sample_from_anchor", from_anchor)
    size = fields.count("block_size", least=2 - from_anchor, most=_LARGEST_BLOCK)
    if any(window and window < size for window in body.windows):
        layer.refuse("sliding_window", f"it must hold the block of {size}")
    return DflashConfig(
        **vars(replace(body, tied=False)) | read_sizes(fields, body),
        features=features,
        block_size=size,
        from_anchor=from_anchor,
        mask_token=fields.count("mask_token_id", least=0, most=body.vocab_size - 1),
        causal_layers=tuple(i for i, flag in enumerate(causal) if flag),
    )


def _with_markov(config: DflashConfig, fields: Fields) -> DflashConfig:
    if rank := fields.count("markov_rank", least=0):
        fields.choice("markov_head_type", "vanilla")
    if not fields.flag("enable_confidence_head", True):
        return replace(config, markov_rank=rank)
    if (reads_token := fields.flag("confidence_head_with_markov", True)) and not rank:
        fields.refuse("confidence_head_with_markov", "its markov_rank is 0")
    return replace(config, markov_rank=rank, confidence="joint" if reads_token else "state")


def _with_selector(config: DflashConfig, fields: Fields) -> Dflash2Config:
    if config.width % (group := fields.count("conv_group_size")):
        fields.refuse("conv_group_size", f"it must divide the hidden_size of {config.width}")
    if config.draft_vocab < config.vocab_size:
        fields.refuse("draft_vocab_size", "DFlash2 drafts from the whole vocabulary")
    return Dflash2Config(
        **vars(config),
        taps=fields.count("conv_kernel_size", most=config.block_size),
        group=group,
        selector_rank=fields.count("selector_rank"),
        candidates=fields.count("selector_top_k", most=config.vocab_size),
    )


def _sources(config: Config) -> dict[str, Source]:
    """A layer's queries are apart from its keys and values, since the context has only those."""
    assert isinstance(config, DflashConfig)
    table = names.sources(config)
    for name in [name for name in table if ".qkv." in name]:
        (queries, shape), *others = table[name].parts.items()
        table[name] = Source({queries: config.weight_shape("qkv")[: len(shape)]})
        table[name.replace(".qkv.", ".kv.")] = Source(dict(others))
    own = {"context": "fc.weight", "context_norm": "hidden_norm.weight"}
    own |= {"head": HEAD} if config.own_head else {}
    if config.markov_rank:
        own |= {"predecessors": "markov_head.markov_w1.weight"}
        own |= {"successors": "markov_head.markov_w2.weight"}
    table |= _plain(config, own)
    if config.confidence:
        shape = 1, *config.weight_shape("confidence")
        table["confidence.weight"] = Source({"confidence_head.proj.weight": shape}, flat=True)
        table |= _plain(config, {"confidence_bias": "confidence_head.proj.bias"})
    if not config.own_embedding:
        del table["embedding.weight"]
    return table | _additions(config) if isinstance(config, Dflash2Config) else table


def _additions(config: Dflash2Config) -> dict[str, Source]:
    own = {f"{x}s": f"candidate_selector.{x}_codebook" for x in ("predecessor", "successor")}
    table = _plain(config, own | {"selector": "candidate_selector.hidden_projection.weight"})
    for name in (
        f"layers.{i}.{x}_conv" for i in range(config.layers) for x in ("attention", "mlp")
    ):
        shape = 2, config.taps, config.width
        table[f"{name}.base.weight"] = Source({f"{name}.base_kernel": shape}, flat=True)
        table |= _plain(config, {f"{name}.dynamic": f"{name}.kernel_projection.weight"})
    return table


def _plain(config: Config, stored: dict[str, str]) -> dict[str, Source]:
    """The sources of modules whose weights are stored as they are held."""
    return {
        f"{module}.weight": Source({name: config.weight_shape(module.split(".")[-1])})
        for module, name in stored.items()
    }


def _find_copies(config: Config, stored: Collection[str]) -> Config:
    """A drafter with a trimmed vocabulary must have its own output head."""
    assert isinstance(config, DflashConfig)
    own_head = HEAD in stored or config.draft_vocab < config.vocab_size
    return replace(config, own_embedding=_EMBEDDING in stored, own_head=own_head)


def speculators_fields(config: DflashConfig, architectures: object) -> dict[str, Any]:
    """The config.json that reads back as this config.

    The layout and the masks are always written, since `speculators` and vLLM default otherwise.
    """
    fields = speculators.shared_fields(config, config.method, architectures, config.drafts) | {
        "aux_hidden_state_layer_ids": config.features,
        "block_size": config.block_size,
        "mask_token_id": config.mask_token,
        "sample_from_anchor": config.from_anchor,
        "sliding_window_non_causal": not config.causal_layers,
    }
    markov = {
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": config.confidence is not None,
        "confidence_head_with_markov": config.confidence == "joint",
    }
    return fields | markov if config.method == "dspark" else fields


SPECULATORS = llama.FAMILY._replace(
    config=_read_speculators,
    sources=_sources,
    body="",
    unused=speculators.UNUSED,
    from_tensors=_find_copies,
)
Z_LAB = SPECULATORS._replace(config=_read_z_lab)
DEEPSPEC = SPECULATORS._replace(config=_read_deepspec)
