"""From the `draft` option to a drafter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specjax.draft.eagle import EagleDrafter
from specjax.draft.lookup import Lookup, WithLookup
from specjax.draft.model import ModelDrafter
from specjax.draft.pairing import check_pair
from specjax.draft.protocol import Drafter
from specjax.errors import OptionError
from specjax.mesh import mesh_of
from specjax.models import Model, Pretrained
from specjax.models.eagle import EagleHead
from specjax.models.sharding import Layout
from specjax.models.shortlist import Trimmed, for_drafting

LOOKUP = "lookup"

Part = Model | EagleHead | Drafter | str
Choice = Part | Sequence[Part] | None


def drafter(choice: object, target: Any) -> Drafter | None:
    """The drafter for a target: a model drafts by sampling, and a `Drafter` stands for itself."""
    if isinstance(choice, list | tuple) and not isinstance(choice, Drafter | Model):
        return _combined(choice, target)
    if isinstance(choice, Model):
        check_pair(target, choice)
        return ModelDrafter(for_drafting(_beside(choice, target)))
    if isinstance(choice, EagleHead):
        check_pair(target, choice)
        return EagleDrafter.of(_beside(choice, target), target)
    if isinstance(choice, ModelDrafter):
        check_pair(target, choice.model)
    if isinstance(choice, Lookup):
        choice.check()
    if choice is None or isinstance(choice, Drafter):
        return choice
    if isinstance(choice, str) and choice == LOOKUP:
        return Lookup()
    raise OptionError(
        f'draft must be a model or a head from specjax.load, "lookup" or a Drafter, not {choice!r}.'
    )


def is_built_in(part: Drafter | None) -> bool:
    """Whether no code of the user's handles a drafter's state."""
    if type(part) is WithLookup:
        return is_built_in(part.other)
    if type(part) is ModelDrafter:
        return type(part.model) in (Pretrained, Trimmed)
    return part is None or type(part) in (Lookup, EagleDrafter)


def _beside(model: Any, target: object) -> Any:
    """A draft that has no mesh runs whole on each device of the target's."""
    mesh = mesh_of(target)
    if mesh_of(model) not in (None, mesh):
        raise OptionError("The draft is on a mesh that the target is not on. Give both the same.")
    if mesh is None or not isinstance(model, Pretrained | EagleHead) or model.layout:
        return model
    return replace(model, layout=Layout.of(mesh, replicate=True))


def _combined(choices: list[Any] | tuple[Any, ...], target: object) -> Drafter | None:
    parts = [drafter(choice, target) for choice in choices]
    if len(parts) == 1:
        return parts[0]
    others = [part for part in parts if not isinstance(part, Lookup)]
    if len(parts) != 2 or len(others) != 1 or others[0] is None:
        raise OptionError(f'A list of drafts must be [model, "lookup"], not {choices!r}.')
    tuned = [choice for choice in choices if isinstance(choice, Lookup)]
    return WithLookup(others[0], *tuned)
