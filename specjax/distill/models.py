"""A run's target and draft, given by name or already loaded."""

from pathlib import Path

from specjax.distill.settings import Settings
from specjax.draft.choice import check_pair
from specjax.errors import ModelError, OptionError
from specjax.machine import require_memory
from specjax.models.checkpoint import Checkpoint
from specjax.models.loading import Storage, read_model, require_room
from specjax.models.model import Description, Pretrained
from specjax.ops.pointwise import GATED

Named = str | Path | Pretrained

_COPIES = 5  # weights, gradients, Adam's two moments, and one more while they are saved


class Models:
    """Making one checks the pair against the settings, and reads no weights."""

    def __init__(self, target: Named, draft: Named, settings: Settings) -> None:
        self._target, self._draft = (
            model if isinstance(model, Pretrained) else Checkpoint.open(model)
            for model in (target, draft)
        )
        self.target, self.draft = self._target.description, self._draft.description
        if self.target.tokenizer is None:
            raise ModelError(f"{self.target.name} has no tokenizer.json, which training needs.")
        if getattr(draft, "quantize", None):
            raise OptionError("An int8 draft has lost the precision that training needs.")
        check_pair(self.target, self.draft)
        _check_sizes(self.target, self.draft, settings)

    def load(self, settings: Settings) -> tuple[Pretrained, Pretrained]:
        storage = Storage.choose(None, None, None)
        unread = [m for m in (self._target, self._draft) if isinstance(m, Checkpoint)]
        require_room(*((checkpoint, storage) for checkpoint in unread))
        needed = _COPIES * 4 * _parameters(self.draft, settings.layers)
        needed += sum(storage.size(checkpoint, 0) for checkpoint in unread)
        require_memory(needed, "training", "Use a smaller draft, or fewer layers (--layers).")
        draft = _read(self._draft, storage)
        same = self._target == self._draft
        return draft if same else _read(self._target, storage), draft


def _read(model: Pretrained | Checkpoint, storage: Storage) -> Pretrained:
    return model if isinstance(model, Pretrained) else read_model(model, storage)


def _parameters(draft: Description, layers: int | None) -> int:
    """Near enough for a check of memory."""
    config = draft.config
    attention = 2 * (config.heads + config.kv_heads) * config.head_size
    layer = attention + (3 if config.activation in GATED else 2) * config.mlp_width
    return config.width * (
        (layers or config.layers) * layer + (2 - config.tied) * config.vocab_size
    )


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
