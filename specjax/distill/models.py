"""A run's target and draft, given by name or already loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specjax.distill.parts import PARTS
from specjax.distill.settings import HEAD_TYPES, Settings
from specjax.distill.students import NEW_HEADS, Student, student_type
from specjax.errors import ModelError, OptionError
from specjax.machine import require_memory
from specjax.mesh import MeshLike
from specjax.models import Head, Pretrained
from specjax.models.checkpoint import Checkpoint
from specjax.models.loading import Storage, read_model, require_room
from specjax.models.model import Description
from specjax.models.shipped import MTP, open_mtp
from specjax.ops.pointwise import GATED

Given = str | Path | Pretrained | Head

_SHARED_COPIES, _WHOLE_COPIES = 3, 2
"""The float32 copies of the draft in training. A mesh shares out the weights and Adam's two
moments. Each device also holds the gradient, and the weights that it computes with or saves."""
_FROZEN_COPIES = 3.5
"""With its matrices frozen: the given weights, the merged ones, their export, and two in int8."""


class Models:
    """Making one checks the models against each other and the settings, and reads no weights."""

    def __init__(
        self,
        target: Given,
        draft: Given | None,
        head: bool,
        options: Mapping[str, Any],
        mesh: MeshLike,
    ) -> None:
        """`options` are the settings that `train` was given."""
        self.settings = settings = Settings.of(options, {})
        self._maker = NEW_HEADS[settings.head_type or HEAD_TYPES[0]]
        mesh = getattr(target, "mesh", None) if mesh is None else mesh
        self._storage = Storage.choose(None, settings.quantize, None, mesh)
        self.placement = self._storage.placement
        if isinstance(target, Pretrained) and target.mesh != self.placement.mesh:
            raise OptionError("The target was not loaded on this mesh. Give its name, or no mesh.")
        if isinstance(target, Pretrained) and settings.quantize not in (None, target.quantize):
            raise OptionError("The target is loaded already. Give its name, or leave out quantize.")
        self._target = _open(target)
        self._draft: Pretrained | Head | Checkpoint | None = None
        if draft is not None:
            self._draft = open_mtp(self._target) if draft == MTP else _open(draft)
        self.target = self._target.description
        self.target.require_model()
        if self.target.tokenizer is None:
            raise ModelError(f"{self.target.name} has no tokenizer.json, which training needs.")
        if getattr(draft, "quantize", None):
            raise OptionError("A quantised draft has lost the precision that training needs.")
        given = self._draft.description if self._draft else None
        if given:
            _check_given(given, head, settings)
        kind = student_type(given.config) if given else self._maker
        defaults = kind.defaults(given) | ({} if given else {"head_type": HEAD_TYPES[0]})
        if settings.anchors and "anchors" not in defaults:
            raise OptionError("anchors is for a block drafter, so leave it out.")
        self.settings = settings = Settings.of(options, defaults)
        self.draft = given or self._maker.design(self.target, settings)
        kind.check(self.draft, self.target, settings)
        context = min(self.target.context_length, self.draft.context_length)
        for name, most, what in (
            ("layers", self.draft.config.layers, "the draft's layers"),
            ("vocab", self.target.vocab_size, "the target's vocabulary"),
            ("sequence_length", context, "the models' context"),
        ):
            if (value := getattr(settings, name)) is not None and value > most:
                raise OptionError(f"{name} must be at most {most} ({what}), not {value}.")

    def load(self, settings: Settings) -> Student:
        """Reads the target onto the mesh and the draft onto none, if training fits in memory."""
        on_mesh, off_mesh = self._storage, Storage(None, None, self._storage.backend)
        models = (self._target, on_mesh), (self._draft, off_mesh)
        unread = [(model, storage) for model, storage in models if isinstance(model, Checkpoint)]
        require_room(*unread)
        copies = _WHOLE_COPIES + _SHARED_COPIES / self.placement.ways("state")
        copies = copies if PARTS[settings.part].matrices else _FROZEN_COPIES
        needed = int(copies * 4 * count_weights(self.draft, settings.layers))
        needed += sum(storage.size(checkpoint, 0) for checkpoint, storage in unread)
        require_memory(needed, "training", "Use a smaller draft, or fewer layers (--layers).")
        draft = self._draft and _read(self._draft, off_mesh)
        same = self._target == self._draft and self.placement.mesh is None and not settings.quantize
        target = draft if same else _read(self._target, on_mesh)
        assert isinstance(target, Pretrained)
        draft = draft or self._maker.new(self.draft, target, settings.seed)
        return student_type(draft.config)(draft, target, settings)


def _check_given(draft: Description, head: bool, settings: Settings) -> None:
    """Refuses the options of a new head that a given draft does not meet."""
    if (head or settings.head_type) and not draft.is_head:
        raise OptionError(f"{draft.name} is not a head. For a new one, give no draft.")
    if settings.head_type not in (None, found := getattr(draft.config, "method", None)):
        raise OptionError(
            f"{draft.name} is of the type {found}. Leave out head_type, or the draft."
        )
    if settings.head_layers:
        raise OptionError(f"head_layers is for a new block drafter, not for {draft.name}.")


def _open(model: Given) -> Pretrained | Head | Checkpoint:
    return model if isinstance(model, Pretrained | Head) else Checkpoint.open(model)


def _read(model: Pretrained | Head | Checkpoint, storage: Storage) -> Pretrained | Head:
    return read_model(model, storage) if isinstance(model, Checkpoint) else model


def count_weights(draft: Description, layers: int | None) -> int:
    """The weights that a token meets in a model cut to `layers`, near enough for a forecast."""
    config = draft.config
    attention = 2 * (config.heads + config.kv_heads) * config.head_size
    hidden = config.experts.chosen * config.experts.width if config.experts else config.mlp_width
    layer = attention + (3 if config.activation in GATED else 2) * hidden
    rows = getattr(config, "draft_vocab", (2 - config.tied) * config.vocab_size)
    return config.width * ((layers or config.layers) * layer + rows)
