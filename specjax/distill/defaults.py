"""The settings that `train` chooses when it is not given them, by the budget and the device.

docs/recipes.md has the measurements behind them. They depend on no clock, so that a run repeats.
"""

import math
from collections.abc import Mapping
from typing import Any

from specjax.distill.budget import DEFAULT_MINUTES, Budget
from specjax.distill.models import Models, count_weights
from specjax.distill.settings import Settings
from specjax.draft.pairing import respelling_for

SCALED = "part", "optimizer", "learning_rate", "held_out", "shard_size", "speculate"
"""A resumed run keeps these as it recorded them, unless they are given."""

_RATES = {"all": 1e-4, "adapters": 3e-3, "last-layers": 3e-4, "norms": 1e-2}
"""The peak rate for each part. The fewer weights there are to move, the further each must go."""
_SHORT_STEPS, _SHORT_MINUTES = 40, 6
"""The adapters' rate is for a run of about this length. In a longer one it falls with the square
root of the length, as the best rate of stochastic gradient descent does."""
_CPU_FLOPS = 4e10
"""About the operations of a target that go into response tokens, for each second of a whole run
on two cores."""
_HELD_OUT = {8_000: 8, 100_000: 16}
"""From the most response tokens that a budget buys on a CPU, to the prompts that it holds out. That
keeps their responses to about an eighth of those written. A larger budget has the usual number."""


def scaled_settings(
    given: Mapping[str, Any], stored: Mapping[str, Any], models: Models, budget: Budget
) -> Settings:
    """`given` are `train`'s keywords, and `stored` the settings of the run to resume, if any."""
    usual = models.settings
    if stored:
        chosen = {name: stored[name] for name in SCALED if name in stored}
    else:
        chosen = _sizes(usual, models, budget) | _method(given, usual, models, budget)
    return Settings.of(given, vars(usual) | chosen)


def learner_settings(given: Mapping[str, Any], models: Models) -> Settings:
    """A `Learner`'s rate never falls, so it has the lower one of a long run."""
    chosen = _method(given, models.settings, models, Budget(None, DEFAULT_MINUTES))
    return Settings.of(given, vars(models.settings) | chosen | {"speculate": False})


def _sizes(settings: Settings, models: Models, budget: Budget) -> dict[str, Any]:
    """The held-out prompts fill one batch of the decoder, which so compiles no other shape."""
    if models.placement.platform != "cpu":
        return {"held_out": settings.writing_batch_size}
    if not budget.minutes:
        return {}
    tokens = budget.deadline * _CPU_FLOPS / (2 * count_weights(models.target, None))
    size = next((size for most, size in _HELD_OUT.items() if tokens <= most), None)
    return {"held_out": size, "shard_size": 2 * size} if size else {}


def _method(
    given: Mapping[str, Any], settings: Settings, models: Models, budget: Budget
) -> dict[str, Any]:
    """A rate that is given alone was chosen for Adam on the whole model, so that is kept."""
    if models.draft.is_head:
        return {}
    on_cpu = models.placement.platform == "cpu"
    is_smaller = count_weights(models.draft, None) < count_weights(models.target, None)
    chosen: dict[str, Any] = {"speculate": is_smaller and not on_cpu}
    if given.get("learning_rate") is None:
        # Adapters can neither mend a cut nor learn the embeddings of new tokens.
        is_changed = settings.layers or models.target.vocab_size > models.draft.vocab_size
        is_changed = is_changed or respelling_for(models.target, models.draft) is not None
        part = given.get("part") or ("adapters" if on_cpu and not is_changed else "all")
        chosen |= {"part": part, "learning_rate": _RATES[part]}
        if part == "adapters":
            length = (budget.steps or 0) / _SHORT_STEPS + (budget.minutes or 0) / _SHORT_MINUTES
            rate = round(_RATES[part] / math.sqrt(max(1, length)), 6)
            chosen |= {"optimizer": "muon", "learning_rate": rate}
    return chosen
