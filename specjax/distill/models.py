"""A run's target and draft, given by name or already loaded."""

from pathlib import Path
from typing import Any

from specjax.distill import head
from specjax.distill.settings import Settings
from specjax.distill.student import off_mesh
from specjax.draft.pairing import check_pair, check_shapes
from specjax.errors import ModelError, OptionError
from specjax.machine import require_memory
from specjax.mesh import MeshLike, make_mesh, ways
from specjax.models.checkpoint import Checkpoint
from specjax.models.heads import Head
from specjax.models.loading import Storage, read_model, require_room
from specjax.models.model import Description, Pretrained
from specjax.ops.pointwise import GATED

Named = str | Path | Pretrained | Head

_SHARED = 3  # copies of the weights that a mesh shares out: themselves and Adam's two moments
_WHOLE = 2  # and on each device: the gradients, and one to compute with or save


class Models:
    """Making one checks the pair against the settings, and reads no weights."""

    def __init__(
        self, target: Named, draft: Named | None, as_head: bool, settings: Settings, mesh: MeshLike
    ) -> None:
        self.mesh = make_mesh(mesh) or getattr(target, "mesh", None)
        if isinstance(target, Pretrained) and target.mesh != self.mesh:
            raise OptionError("The target was not loaded on this mesh. Give its name, or no mesh.")
        self._target, self._draft = _open(target), None if draft is None else _open(draft)
        self.target = self._target.description
        self.target.require_model()
        if self.target.tokenizer is None:
            raise ModelError(f"{self.target.name} has no tokenizer.json, which training needs.")
        if getattr(draft, "quantize", None):
            raise OptionError("An int8 draft has lost the precision that training needs.")
        self.draft = self._draft.description if self._draft else head.design(self.target, settings)
        if self.draft.is_head:
            check_shapes(self.target, self.draft)
            _check_head(self.draft, settings)
        elif as_head:
            raise OptionError(f"{self.draft.name} is not a head. For a new one, give no draft.")
        elif settings.unroll != Settings.unroll:
            raise OptionError(f"unroll is for a head, and {self.draft.name} is a model.")
        else:
            check_pair(self.target, self.draft)
        _check_sizes(self.target, self.draft, settings)

    def load(self, settings: Settings) -> tuple[Pretrained, Any]:
        """The target on the mesh, and the draft on none."""
        heavy = Storage.choose(None, None, None, self.mesh)
        light = Storage(None, None, heavy.backend)
        pairs = (self._target, heavy), (self._draft, light)
        unread = [(model, held) for model, held in pairs if isinstance(model, Checkpoint)]
        require_room(*unread)
        copies = _WHOLE + _SHARED / ways(self.mesh, "state")
        needed = int(copies * 4 * _parameters(self.draft, settings.layers))
        needed += sum(held.size(checkpoint, 0) for checkpoint, held in unread)
        require_memory(needed, "training", "Use a smaller draft, or fewer layers (--layers).")
        if self._draft is None:
            target = _read(self._target, heavy)
            return target, head.new_head(target, settings)
        draft = _read(self._draft, light)
        if isinstance(draft, Head):
            target = _read(self._target, heavy)
            return target, head.adopted(draft, target.description)
        same = self._target == self._draft and self.mesh is None
        return draft if same else _read(self._target, heavy), off_mesh(draft)


def _open(model: Named) -> Pretrained | Head | Checkpoint:
    return model if isinstance(model, Pretrained | Head) else Checkpoint.open(model)


def _read(model: Any, storage: Storage) -> Any:
    return read_model(model, storage) if isinstance(model, Checkpoint) else model


def _check_head(draft: Any, settings: Settings) -> None:
    writes = settings.data in ("draft", "mix")
    faults = {
        "has only one layer, so leave out layers": settings.layers,
        "keeps its tokens, so leave out vocab": settings.vocab and draft.folders,
        "cannot write without its target, so data must be target or text": writes,
    }
    for fault, found in faults.items():
        if found:
            raise OptionError(f"The draft, {draft.name}, {fault}.")


def _parameters(draft: Description, layers: int | None) -> int:
    """Near enough for a check of memory."""
    config = draft.config
    attention = 2 * (config.heads + config.kv_heads) * config.head_size
    layer = attention + (3 if config.activation in GATED else 2) * config.mlp_width
    rows = getattr(config, "draft_vocab", (2 - config.tied) * config.vocab_size)
    return config.width * ((layers or config.layers) * layer + rows)


def _check_sizes(target: Description, draft: Description, settings: Settings) -> None:
    limits = {
        "layers": (draft.config.layers, "the draft's layers"),
        "vocab": (target.vocab_size, "the target's vocabulary"),
        "sequence_length": (
            min(target.context_length, draft.context_length),
            "the models' context",
        ),
    }
    for name, (most, what) in limits.items():
        if (value := getattr(settings, name)) is not None and value > most:
            raise OptionError(f"{name} must be at most {most} ({what}), not {value}.")
