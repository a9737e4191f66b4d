"""Whether a draft suits a target."""

import contextlib
import os
from pathlib import Path

from specjax.errors import ModelError, SpecjaxError
from specjax.models import Head, Model
from specjax.models.checkpoint import Checkpoint
from specjax.models.config import TARGET_FINGERPRINT, HeadConfig
from specjax.models.model import Description, Loaded
from specjax.models.protocol import UserModel
from specjax.text.respelling import Respelling, respelling
from specjax.text.tokenizer import Conflict

_PADDED_SHARE = 0.01
"""The share of a vocabulary that may be padding or added tokens. Qwen's sizes differ by 0.1%."""


def check_pair(target: Model | Description, draft: Model | Head | Description) -> None:
    """Refuses a head that is another target's, or a draft that cannot be given the target's text.

    Padded embeddings and tokens that only one of the two has are harmless.
    """
    big, small = _known(target), _known(draft)
    if isinstance(small, UserModel):
        if not small.rewinds:
            raise ModelError("A model with commit_block cannot draft: it could not undo a draft.")
    elif isinstance(small.config, HeadConfig):
        if isinstance(big, UserModel):
            raise ModelError(f"The head {small.name} needs a target from specjax.load.")
        check_shapes(big, small)
        _check_origin(big, small.name, small.config)
    can_respell = isinstance(small, UserModel) or not (small.is_head or small.config.recurrent)
    if can_respell or not (conflict := _conflict(big, small)):
        return
    token, ours, theirs = conflict
    raise ModelError(
        f"{small.name} cannot draft for {big.name}: their tokenizers differ (id {token} is "
        f"{ours!r} to the target and {theirs!r} to the draft), which neither a head nor a model "
        "with recurrent layers can bridge. Use a draft of the same family."
    )


def respelling_for(target: Model | Description, draft: Model | Description) -> Respelling | None:
    """How a draft spells the target's tokens, or None if its ids mean the same."""
    big, small = _known(target), _known(draft)
    if not (big.tokenizer and small.tokenizer and _conflict(big, small)):
        return None
    return respelling(big.tokenizer, small.tokenizer, big.vocab_size)


def _conflict(target: Description | UserModel, draft: Description | UserModel) -> Conflict | None:
    one, other = target.tokenizer, draft.tokenizer
    return one.conflict_with(other) if one and other else None


def _known(model: Model | Head | Description) -> Description | UserModel:
    """What can be told of a model without its weights."""
    if isinstance(model, Loaded):
        return model.description
    return model if isinstance(model, Description | UserModel) else UserModel(model)


def check_shapes(target: Description, head: Description) -> None:
    """Refuses a head that could not draft for a target even after training."""
    ours, theirs = head.config, target.config
    assert isinstance(ours, HeadConfig)
    layers, faults = ours.features_in(theirs), []
    if ours.target_width != theirs.width:
        faults.append(f"it reads a hidden_size of {ours.target_width}, not {theirs.width}")
    # Only its weights, which bring its fingerprint, show whether a head has an embedding.
    elif ours.width != theirs.width and head.norm_fingerprint and ours.borrows_embedding:
        faults.append(f"it has no embed_tokens of its own, and needs {ours.width} columns")
    if abs(ours.vocab_size - theirs.vocab_size) > _PADDED_SHARE * theirs.vocab_size:
        faults.append(f"its vocab_size is {ours.vocab_size}, not {theirs.vocab_size}")
    if min(layers) < 0 or max(layers) > theirs.layers:
        faults.append(f"it reads layers {list(layers)}, and the target has {theirs.layers}")
    if faults:
        remedy = "Use this target's own, or train one"
        raise _refusal(head.name, ours, target, "; ".join(faults), remedy)


def _check_origin(target: Description, name: str, head: HeadConfig) -> None:
    """Compares the targets' fingerprints where both are known, and else their names on the hub."""
    named, expected = head.made_for, head.target_fingerprint
    fields = f"{TARGET_FINGERPRINT} and " * bool(expected) + "the verifier's name_or_path"
    if expected is None and named and os.path.isdir(named):  # noqa: PTH112 (which never raises)
        with contextlib.suppress(SpecjaxError):
            expected = Checkpoint.open(Path(named)).description.norm_fingerprint
    if expected and (found := target.norm_fingerprint):
        reason = "the target's weights are other ones" if expected != found else None
    else:
        names = {_on_the_hub(name) for name in (named, target.name)} - {""}
        reason = "the names differ" if len(names) > 1 and len(target.folders) < 2 else None
    if reason:
        remedy = f"To use it anyway, remove {fields} from its config.json. Better, fine-tune it"
        raise _refusal(name, head, target, reason, remedy)


def _on_the_hub(name: str | None) -> str:
    """A hub id without its owner, since a model has mirrors. Empty for a folder."""
    if not name or name.count("/") > 1 or name[0] in "./~" or os.path.isdir(name):  # noqa: PTH112
        return ""
    return name.rpartition("/")[2].lower().removeprefix("meta-")


def _refusal(name: str, head: HeadConfig, target: Description, why: str, remedy: str) -> ModelError:
    return ModelError(
        f"The head {name} was made for {head.made_for or 'another target'}, so it cannot draft for "
        f"{target.name}: {why}. {remedy} with `specjax distill --head`."
    )
