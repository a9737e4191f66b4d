"""What a draft step and a verify pass cost on this machine: measured once, and then stored.

Decoding reads these and never the clock, so the same seed gives the same text each time.
"""

import contextlib
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.draft import Drafter
from specjax.draft.protocol import drafts_at_once
from specjax.errors import SpecjaxError, StorageError
from specjax.files import cache_folder, check_version, read_json, write_json
from specjax.generation.timing import measure
from specjax.generation.tree_timing import measure_trees
from specjax.machine import device_name, processor
from specjax.models import Model, Pretrained, Target, as_target
from specjax.models.protocol import UserModel
from specjax.placement import device_of
from specjax.policies.costs import Costs
from specjax.policies.protocol import TreeShape
from specjax.waiting import waiting_for

Timings = dict[str, np.ndarray]

FORMAT_VERSION = 1
_REVISION = 3
"""Raised when the kernels' speeds change, so that costs from before are measured anew."""

_unsaved: dict[str, Timings] = {}
"""Costs that could not be written, so that this process at least keeps to them."""

_MOST_DRAFTS = {"cpu": {2: 7, 8: 3}, "accelerator": {16: 15, 64: 7, 256: 3}}
"""From the largest batch that gets it to the most drafts in a round; a larger batch gets 1. More
tokens in a pass cost little until it is bound by arithmetic, which takes some 300 on an H100."""


_TIMED = "contexts", "draft", "verify"
"""The fields of `Costs` that are stored. The drafter itself says the other."""


def most_drafts(batch: int, platform: str, drafter: Drafter | None = None) -> int:
    widths = _MOST_DRAFTS["cpu" if platform == "cpu" else "accelerator"]
    most = next((width for largest, width in widths.items() if batch <= largest), 1)
    return min(most, drafts_at_once(drafter) or most)


def of_drafter(costs: Costs, drafter: Drafter) -> Costs:
    """Timings, with whether the drafter's cost grows with the number of its drafts."""
    return costs._replace(later=np.float32(0)) if drafts_at_once(drafter) else costs


def calibration(model: Model, drafter: Drafter, batch: int) -> Costs:
    """The stored costs of models of these shapes, measured now if there are none.

    All hosts use the first one's, since they must choose alike.
    """
    target = as_target(model)
    if stored := stored_costs(target, drafter, batch):
        return stored
    with waiting_for("Timing these models on this machine, which is done once"):
        k = most_drafts(batch, target.placement.platform, drafter)
        costs = measure(target, drafter, batch, k)
    timings = {name: getattr(costs, name) for name in _TIMED}
    timings = target.placement.hosts.first(_store, _key(target, drafter, batch), timings)
    return of_drafter(costs._replace(**timings), drafter)


def stored_costs(target: Target, drafter: Drafter, batch: int) -> Costs | None:
    k = most_drafts(batch, target.placement.platform, drafter)
    costs = target.placement.hosts.first(_stored, _key(target, drafter, batch), k)
    return costs and of_drafter(costs, drafter)


def tree_calibration(
    target: Target, drafter: Drafter, batch: int, shapes: tuple[TreeShape, ...]
) -> np.ndarray:
    """Likewise, `Costs.trees`. They have a file of their own, so chains keep their costs."""
    if (stored := stored_tree_costs(target, drafter, batch, shapes)) is not None:
        return stored
    contexts = calibration(target, drafter, batch).contexts
    with waiting_for("Timing trees on this machine, which is done once"):
        timings = {"trees": measure_trees(target, drafter, batch, np.asarray(contexts), shapes)}
    key = _key(target, drafter, batch, shapes)
    return target.placement.hosts.first(_store, key, timings)["trees"]


def stored_tree_costs(
    target: Target, drafter: Drafter, batch: int, shapes: tuple[TreeShape, ...]
) -> np.ndarray | None:
    key, sizes = _key(target, drafter, batch, shapes), {"trees": (len(shapes), 2)}
    timings = target.placement.hosts.first(_read, key, sizes)
    return None if timings is None else timings["trees"]


def _path(key: str) -> Path:
    return cache_folder() / "calibration" / f"{key}.json"


def _stored(key: str, k: int) -> Costs | None:
    timings = _read(key, dict(zip(_TIMED, [(2,), (2,), (k + 1, 2)], strict=True)))
    return None if timings is None else Costs(**timings)


def _read(key: str, sizes: dict[str, tuple[int, ...]]) -> Timings | None:
    """What cannot be used is measured again."""
    with contextlib.suppress(SpecjaxError, OSError):
        return _unsaved.get(key) or _parse(read_json(_path(key)), _path(key), sizes)
    return None


def _store(key: str, timings: Timings) -> Timings:
    try:
        lists = {name: seconds.tolist() for name, seconds in timings.items()}
        write_json(_path(key), {"version": FORMAT_VERSION, **lists})
    except StorageError as error:
        warnings.warn(f"{error} Until then, another process may draft otherwise.", stacklevel=2)
        _unsaved[key] = timings
    return timings


def _key(target: Target, drafter: Drafter, batch: int, trees: tuple[TreeShape, ...] = ()) -> str:
    """The same for models of the same kinds and shapes, whatever their weights."""
    given = target.model if isinstance(target, UserModel) else target, drafter
    leaves = jax.tree.leaves_with_path(given)
    shapes = [(str(path), np.shape(x), str(getattr(x, "dtype", ""))) for path, x in leaves]
    kinds = [type(part).__qualname__ for part in given]
    kinds += [f"blocks of {size}"] if (size := drafts_at_once(drafter)) else []
    kinds += [f"trees of {trees}"] if trees else []
    device = device_name(device_of(target))
    machine = device, processor(), jax.__version__, target.backend
    models = jax.tree.leaves(given, lambda part: isinstance(part, Pretrained))
    places = [(m.attention, repr(m.layout)) for m in models if isinstance(m, Pretrained)]
    facts = json.dumps([FORMAT_VERSION, _REVISION, machine, batch, kinds, shapes, places])
    return hashlib.sha256(facts.encode()).hexdigest()[:16]


def _parse(document: dict[str, Any], path: Path, sizes: dict[str, tuple[int, ...]]) -> Timings:
    check_version(path, document.get("version"), FORMAT_VERSION)
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        arrays = {name: np.array(document[name], np.float32) for name in sizes}
        valid = all(np.isfinite(x).all() and (x > 0).all() for x in arrays.values())
        if valid and {name: x.shape for name, x in arrays.items()} == sizes:
            return arrays
    raise StorageError(f"{path} is damaged.")
