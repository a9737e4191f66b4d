"""The rotary embedding of a config, in each of the ways that transformers has written it."""

from typing import Any

from specjax.models.config import Rotary
from specjax.models.families import scalings
from specjax.models.families.family import Fields

LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"

_RESCALES = "attention_factor", "mscale", "mscale_all_dim"
"""YaRN's settings that scale attention whatever the factor."""
_KINDS = "default", "linear", "llama3", "dynamic", "yarn", "longrope", "proportional"
"""Dynamic scaling begins only past the model's context, so it is the default here."""
_TABLES = {"yarn": scalings.yarn, "longrope": scalings.longrope}


def read_rotary(
    fields: Fields, head_size: int, layer_type: str | None = None, rotates_part: bool = False
) -> Rotary:
    """Older configs have `rope_theta` and `rope_scaling`; newer ones only `rope_parameters`.

    Either section may have a part for each type of layer. Without a `layer_type`, they must agree.
    """
    section = _section(fields, "rope_parameters", layer_type)
    section |= _section(fields, "rope_scaling", layer_type)
    rope = fields.updated({"rope_type": None} | section)
    kind = "default" if _scales_nothing(rope) else rope.choice("rope_type", *_KINDS)
    rope.choice("llama_4_scaling_beta", 0)
    rope.choice("alpha", None)  # a scaling of the base that some give the dynamic type
    if kind == "proportional":
        return scalings.proportional(rope, _by_formula(rope, kind), head_size)
    if not rotates_part:
        rope.choice("partial_rotary_factor", 1)
    size = int(head_size * rope.number("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        rope.refuse("partial_rotary_factor", "it must leave an even number of a head's features")
    rotary = _by_formula(rope, kind)
    if kind in _TABLES:
        return _TABLES[kind](rope, rotary, size)
    return rotary if size == head_size else scalings.table(rotary, rotary.frequencies(size))


def read_both_rotaries(
    fields: Fields, head_size: int, theta: object, local_theta: object
) -> tuple[Rotary, Rotary]:
    """Those of full attention and of sliding windows, given the base that each has by default."""
    for name, value in fields.section("rope_parameters").items():
        if name not in LAYER_TYPES and value not in (None, "default"):
            fields.refuse("rope_parameters", "this architecture has them for each type of layer")
    # A `rope_scaling` that has no part for each type of layer is for full attention alone.
    local = {"rope_theta": local_theta, "rope_scaling": fields.section("rope_scaling").get(SLIDING)}
    full = read_rotary(fields.updated({"rope_theta": theta}), head_size, FULL)
    return full, read_rotary(fields.updated(local), head_size, SLIDING)


def _by_formula(rope: Fields, kind: str) -> Rotary:
    theta = rope.number("rope_theta", 10000)
    if kind != "llama3":
        return Rotary(theta, rope.number("factor") if kind == "linear" else 1.0)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", "it must exceed low_freq_factor")
    return Rotary(theta, rope.number("factor"), (scalings.original_context(rope), low, high))


def _section(fields: Fields, name: str, layer_type: str | None) -> dict[str, Any]:
    """A section's values for a type of layer, less nulls. `type` is `rope_type`'s old name."""
    outer = fields.inner(name)
    parts = [outer.section(kind) for kind in LAYER_TYPES if layer_type in (kind, None)]
    parts = [part for part in parts if part]
    if parts[1:] and parts[0] != parts[1]:
        fields.refuse(name, "this architecture has one rotary embedding for all its layers")
    shared = {key: value for key, value in outer.values.items() if key not in LAYER_TYPES}
    levels = [
        level for part in (shared, *parts) for level in ({"rope_type": part.get("type")}, part)
    ]
    given = (item for level in levels for item in level.items())
    return {key: value for key, value in given if value is not None}


def _scales_nothing(rope: Fields) -> bool:
    """With a factor of 1 and no longer context, YaRN is the default."""
    context = rope.get("max_position_embeddings")
    return (
        rope.get("rope_type") == "yarn"
        and rope.get("factor") == 1
        and rope.get("original_max_position_embeddings", context) == context
        and all(rope.get(name, 1) == 1 for name in _RESCALES)
    )
