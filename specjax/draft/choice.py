"""From the `draft` option to a drafter."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import jax

from specjax.draft.assistant import AssistantDrafter
from specjax.draft.block import BlockDrafter
from specjax.draft.eagle import EagleDrafter
from specjax.draft.lookup import Lookup, WithLookup
from specjax.draft.model import ModelDrafter
from specjax.draft.mtp import MtpDrafter
from specjax.draft.pairing import check_pair, respelling_for
from specjax.draft.protocol import Drafter
from specjax.errors import OptionError
from specjax.models import Head, Model, Pretrained, Target
from specjax.models.config import HeadConfig
from specjax.models.heads.assistant import AssistantConfig
from specjax.models.heads.dflash import DflashConfig
from specjax.models.heads.dflash2 import Dflash2Config
from specjax.models.heads.eagle import EagleConfig
from specjax.models.heads.mtp import MtpConfig
from specjax.models.protocol import UserModel
from specjax.models.respelt import Respelt
from specjax.models.shipped import MTP, mtp_of
from specjax.models.shortlist import for_drafting

HEAD_DRAFTERS: dict[type[HeadConfig], Callable[[Head, Pretrained], Drafter]] = {
    AssistantConfig: AssistantDrafter.of,
    DflashConfig: BlockDrafter.of,
    Dflash2Config: BlockDrafter.of,
    EagleConfig: EagleDrafter.of,
    MtpConfig: MtpDrafter.of,
}
"""How each kind of head drafts for a target."""

LOOKUP = "lookup"

Single = Model | Head | Drafter | str
Choice = Single | Sequence[Single] | None
Draft = TypeVar("Draft", Model, Head)


def drafter(choice: object, target: Model) -> Drafter | None:
    """Makes a `Drafter` of any value of `generate`'s `draft`.

    Args:
        choice: A model or a head from `load`, any `Model`, or "mtp" for the target's own MTP
            layer; "lookup"; a list of one of the former and "lookup"; a `Drafter`; or None.
        target: The model that it will draft for.

    Returns:
        The drafter. A `Drafter` and None are returned as they are.

    Raises:
        OptionError: If the choice is none of those.
        ModelError: If it is another target's head, or its tokenizer cannot be bridged.

    Examples:
        >>> import specjax
        >>> specjax.draft.drafter("lookup", specjax.testing.toy_model(0))
        Lookup(min_match=2)
    """
    if isinstance(choice, list | tuple) and not isinstance(choice, Drafter | Model):
        return _combined(choice, target)
    if isinstance(choice, str) and choice == MTP:
        choice = mtp_of(target)
    if isinstance(choice, Model):
        check_pair(target, choice)
        model, table = for_drafting(_beside(choice, target)), respelling_for(target, choice)
        return ModelDrafter(model if table is None else Respelt(model, jax.device_put(table)))
    if isinstance(choice, Head):
        check_pair(target, choice)
        assert isinstance(target, Pretrained)
        return HEAD_DRAFTERS[type(choice.config)](_beside(choice, target), target)
    if isinstance(choice, Lookup):
        choice.check()
    if choice is None or isinstance(choice, Drafter):
        return choice
    if isinstance(choice, str) and choice == LOOKUP:
        return Lookup()
    raise OptionError(
        'draft must be a model or a head from specjax.load, "lookup", "mtp" or a Drafter, '
        f"not {choice!r}."
    )


def _beside(draft: Draft, target: Model) -> Draft:
    """A loaded draft that has no mesh runs whole on each device of the target's."""
    placement = (target if isinstance(target, Target) else UserModel(target)).placement
    if not isinstance(draft, Pretrained | Head) or draft.mesh == placement.mesh:
        return draft
    if draft.mesh is not None:
        raise OptionError("The draft is on a mesh that the target is not on. Give both the same.")
    return replace(draft, placement=placement.replicated())


def _combined(choices: Sequence[object], target: Model) -> Drafter | None:
    drafters = [drafter(choice, target) for choice in choices]
    if len(drafters) == 1:
        return drafters[0]
    others = [each for each in drafters if not isinstance(each, Lookup)]
    if len(drafters) != 2 or len(others) != 1 or others[0] is None:
        raise OptionError(f'A list of drafts must be [model, "lookup"], not {choices!r}.')
    tuned = [choice for choice in choices if isinstance(choice, Lookup)]
    return WithLookup(others[0], *tuned)
