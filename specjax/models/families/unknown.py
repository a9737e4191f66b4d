"""Tells a head's unknown settings from the bookkeeping that tools leave in its config.

Heads have no one definition, and each trainer adds flags of its own. One that is ignored cannot
change the output, but would make the head guess badly. So a field is refused if its name speaks of
the forward pass and its value is in force. All others are ignored.
"""

import re

from specjax.models.families.family import Fields

_FORWARD_PASS = re.compile(
    r"(^|_)((layer|rms)?norm|bias|rope|rotary|alibi|scal(e|ar|ing)|multiplier|(soft)?cap(ping)?"
    r"|experts?|moe|mtp|residual|window|qkv?|sinks?|lora_rank|activation|pruned|parallel_draft.*)($|_)"
)
_TRAINING = re.compile(r"^_|grad|loss|lr|dropout|init|train|checkpoint|optim|data|ddp|offload|fp16")
_ALWAYS_ON = (
    "use_input_layernorm_in_first_layer",
    "use_last_layernorm",
    "is_causal",
    "use_rope",
    "rope_is_neox_style",
)
"""Flags that some exporters spell out, for what every head that specjax reads does."""
_USUAL = "default", "silu", "swish", "swiglu", "rms", "rmsnorm", "rms_norm"
"""The names of the rotary embedding, the activation and the norm that every such head has."""


def refuse_unknown(fields: Fields, *known: str) -> None:
    """Checks the fields that are not `known`, which are strings of names with spaces between."""
    for name in sorted(fields.values.keys() - set(" ".join(known).split())):
        if name in _ALWAYS_ON:
            fields.choice(name, True)
        elif _FORWARD_PASS.search(name) and not _TRAINING.search(name) and _acts(fields.get(name)):
            fields.refuse(name, "specjax does not know what that does to such a head")


def _acts(value: object) -> bool:
    """What is empty or off does nothing, and nor does a factor or a count of 1."""
    return value is True or (bool(value) and value != 1 and str(value).lower() not in _USUAL)
