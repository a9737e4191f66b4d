"""The drafter that a target's own checkpoint holds."""

from dataclasses import replace
from typing import cast
from weakref import WeakKeyDictionary

import jax

from specjax.errors import ModelError, OptionError
from specjax.models.checkpoint import Checkpoint
from specjax.models.families import mtp, read_fields
from specjax.models.heads import Head
from specjax.models.loading import Storage, read_model
from specjax.models.model import Loaded, Pretrained

MTP = "mtp"

_loaded: WeakKeyDictionary[Pretrained, Head] = WeakKeyDictionary()
"""Each is read once, and lives as long as its target."""


def open_mtp(target: Checkpoint | Loaded) -> Checkpoint:
    """The MTP layer as a checkpoint of its own. The target's weights are downloaded if need be."""
    name, folder = target.description.name, target.description.folders[0]
    fields, _ = read_fields(folder, name)
    if fields.get("model_type") not in mtp.TARGETS:
        raise ModelError(f"{name} has no MTP layer: specjax reads that of Qwen3.5 and later.")
    config = mtp.FAMILY.config(fields)
    whole = (target if isinstance(target, Checkpoint) else Checkpoint.open(folder)).fetched()
    if not any(tensor.name.startswith(mtp.PREFIX) for tensor in whole.stored):
        raise ModelError(
            f"{name} has no tensors {mtp.PREFIX}*. Fine-tuning and quantising often drop them, so "
            "use another draft, or the original checkpoint."
        )
    own = replace(whole.description, name=f"the MTP layer of {name}", config=config)
    return Checkpoint(whole.location, mtp.FAMILY, own, whole.dtype, scheme=whole.scheme).fetched()


def mtp_of(target: object) -> Head:
    """A loaded target's MTP layer, held as the target is."""
    if not isinstance(target, Pretrained) or not target.description.folders:
        raise OptionError(f'draft="{MTP}" needs a target from specjax.load.')
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(target)):
        raise OptionError(f'Outside jax.jit, call specjax.draft.drafter("{MTP}", target).')
    if target not in _loaded:
        held = target.dtype, target.quantize, target.backend, target.placement.replicated()
        storage = Storage(*held, target.attention or "xla")
        _loaded[target] = cast(Head, read_model(open_mtp(target), storage))
    return _loaded[target]
