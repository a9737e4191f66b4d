"""What a draft step and a verify pass cost on this machine: measured once, and then stored.

Decoding reads these and never the clock, so a seed gives the same text each time.
"""

import contextlib
import hashlib
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.decode.pace import Costs
from specjax.draft import Drafter
from specjax.errors import SpecjaxError, StorageError
from specjax.files import cache_folder, check_version, read_json, write_json
from specjax.generation.timing import measure
from specjax.hosts import Hosts
from specjax.machine import device_name, processor
from specjax.mesh import mesh_of
from specjax.models import Model, Pretrained
from specjax.placement import device_of, platform_of

FORMAT_VERSION = 1

_unsaved: dict[str, Costs] = {}

_MOST_DRAFTS = {"cpu": {2: 7, 8: 3}, "accelerator": {16: 15, 64: 7, 256: 3}}
"""The width of an automatic round, by the largest batch that gets it; beyond those it is 1. Rows
are nearly free until a pass is bound by arithmetic, which takes some 300 of them on an H100."""


def most_drafts(batch: int, platform: str) -> int:
    widths = _MOST_DRAFTS["cpu" if platform == "cpu" else "accelerator"]
    return next((width for largest, width in widths.items() if batch <= largest), 1)


def calibration(target: Model, drafter: Drafter, batch: int) -> Costs:
    """The stored costs of models of these shapes, measured now if there are none.

    All hosts use the first one's, since they must choose alike.
    """
    key, hosts = _key(target, drafter, batch), Hosts.of(mesh_of(target))
    k = most_drafts(batch, platform_of(target))
    if stored := hosts.first(_stored, key, k):
        return stored
    logging.getLogger("specjax").info("Timing these models on this machine, which is done once.")
    return hosts.first(_store, key, measure(target, drafter, batch, k))


def _path(key: str) -> Path:
    return cache_folder() / "calibration" / f"{key}.json"


def _stored(key: str, k: int) -> Costs | None:
    """What cannot be used is measured again."""
    with contextlib.suppress(SpecjaxError, OSError):
        return _unsaved.get(key) or _parse(read_json(_path(key)), _path(key), k)
    return None


def _store(key: str, costs: Costs) -> Costs:
    try:
        lists = jax.tree.map(np.ndarray.tolist, costs._asdict())
        write_json(_path(key), {"version": FORMAT_VERSION, **lists})
    except StorageError as error:
        warnings.warn(f"{error} Until then, another process may draft otherwise.", stacklevel=2)
        _unsaved[key] = costs
    return costs


def _key(target: Model, drafter: Drafter, batch: int) -> str:
    """The same for models of the same kinds and shapes, whatever their weights."""
    leaves = jax.tree.leaves_with_path((target, drafter))
    shapes = [(str(path), np.shape(x), str(getattr(x, "dtype", ""))) for path, x in leaves]
    kinds = [type(part).__qualname__ for part in (target, drafter)]
    device = device_name(device_of(target))
    machine = device, processor(), jax.__version__, getattr(target, "backend", None)
    models = jax.tree.leaves((target, drafter), lambda part: isinstance(part, Pretrained))
    places = [(m.attention, repr(m.layout)) for m in models if isinstance(m, Pretrained)]
    facts = json.dumps([FORMAT_VERSION, machine, batch, kinds, shapes, places])
    return hashlib.sha256(facts.encode()).hexdigest()[:16]


def _parse(document: dict[str, Any], path: Path, k: int) -> Costs:
    check_version(path, document.get("version"), FORMAT_VERSION)
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        arrays: Any = [np.array(document[name], np.float32) for name in Costs._fields]
        sound = all(np.isfinite(x).all() and (x > 0).all() for x in arrays)
        if sound and [x.shape for x in arrays] == [(2,), (2,), (k + 1, 2)]:
            return Costs(*arrays)
    raise StorageError(f"{path} is damaged.")
