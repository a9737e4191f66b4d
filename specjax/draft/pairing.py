"""Whether a draft suits a target."""

import contextlib
import os
from pathlib import Path
from typing import Any

from specjax.errors import ModelError, SpecjaxError
from specjax.models.checkpoint import Checkpoint
from specjax.models.config import EagleConfig
from specjax.models.families.eagle import TARGET_MARK
from specjax.models.model import Description

_PADDING = 0.01
"""The share of a vocabulary that may be padding or added tokens."""


def check_pair(target: Any, draft: Any) -> None:
    """Refuses a head that is another target's, or a draft whose ids mean other tokens.

    Padded embeddings and tokens that only one of the two has are harmless.
    """
    if isinstance(getattr(draft, "config", None), EagleConfig):
        check_shapes(target, draft)
        _check_origin(getattr(target, "description", target), draft)
    mine, theirs = getattr(target, "tokenizer", None), getattr(draft, "tokenizer", None)
    if mine and theirs and (conflict := mine.conflict_with(theirs)):
        token, ours, other = conflict
        raise ModelError(
            f"{draft.name} cannot draft for {target.name}: their tokenizers differ (id {token} is "
            f"{ours!r} to the target and {other!r} to the draft). Use a draft of the same family."
        )


def check_shapes(target: Any, head: Any) -> None:
    """What a head needs even of a target that it is yet to be trained for."""
    if not isinstance(getattr(target, "description", target), Description):
        raise ModelError(f"The head {head.name} needs a target from specjax.load.")
    ours, theirs = head.config, target.config
    layers, faults = ours.features_in(theirs), []
    if ours.target_width != theirs.width:
        faults.append(f"it reads a hidden_size of {ours.target_width}, not {theirs.width}")
    elif (
        ours.width != theirs.width
        and getattr(head, "description", head).mark
        and not ours.own_embedding
    ):
        faults.append(f"it has no embed_tokens of its own, and needs {ours.width} columns")
    if abs(ours.vocab_size - theirs.vocab_size) > _PADDING * theirs.vocab_size:
        faults.append(f"its vocab_size is {ours.vocab_size}, not {theirs.vocab_size}")
    if min(layers) < 0 or max(layers) > theirs.layers:
        faults.append(f"it reads layers {list(layers)}, and the target has {theirs.layers}")
    if faults:
        raise _refusal(head, target, "; ".join(faults), "Use this target's own, or train one")


def _check_origin(target: Description, head: Any) -> None:
    """By the target's mark where that is known, and else by the two names on the hub."""
    named, mark = head.config.made_for, head.config.target_mark
    fields = f"{TARGET_MARK} and " * bool(mark) + "the verifier's name_or_path"
    if mark is None and named and os.path.isdir(named):  # noqa: PTH112 (which never raises)
        with contextlib.suppress(SpecjaxError):
            mark = Checkpoint.open(Path(named)).description.mark
    if mark and target.mark:
        reason = "the target's weights are other ones" if mark != target.mark else None
    else:
        names = {_on_the_hub(name) for name in (named, target.name)} - {""}
        reason = "the names differ" if len(names) > 1 and len(target.folders) < 2 else None
    if reason:
        remedy = f"To use it anyway, remove {fields} from its config.json. Better, fine-tune it"
        raise _refusal(head, target, reason, remedy)


def _on_the_hub(name: str | None) -> str:
    """Without the owner, since a model has mirrors. Empty for a folder."""
    if not name or name.count("/") > 1 or name[0] in "./~" or os.path.isdir(name):  # noqa: PTH112
        return ""
    return name.rpartition("/")[2].lower().removeprefix("meta-")


def _refusal(head: Any, target: Any, reason: str, remedy: str) -> ModelError:
    return ModelError(
        f"The head {head.name} was made for {head.config.made_for or 'another target'}, so it "
        f"cannot draft for {target.name}: {reason}. {remedy} with `specjax distill --head`."
    )
