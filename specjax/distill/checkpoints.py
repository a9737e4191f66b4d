"""The state of training on disk, through Orbax. The last one goes only when the next is whole.

Only the store calls these functions. All hosts `save` and `restore` together, each its own shards.
"""

import contextlib
import logging
import os
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

import jax
import orbax.checkpoint as ocp

from specjax.distill.step import TrainState
from specjax.errors import StorageError
from specjax.files import check_version, writing

FORMAT_VERSION = 1


@dataclass
class DataPosition:
    """Where a run is in its data."""

    visit: int = -1
    """A visit is one pass over one shard. Its number and the run's seed decide its random draws."""
    shard: int | None = None
    """The number of the corpus's shard, or None for a shard that the draft wrote."""
    row: int = 0
    uses: list[int] = field(default_factory=list)
    """How often each of the corpus's shards has been visited."""


@dataclass
class Progress:
    """All of a run's state that is not an array. Its `seconds` count only the steps."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    position: DataPosition = field(default_factory=DataPosition)


def latest(folder: Path) -> int | None:
    """The last step that was saved. Orbax names a checkpoint by its step only once it is whole."""
    return max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=None)


def make_room(folder: Path, state: TrainState) -> None:
    """Removes unfinished checkpoints, and refuses a disk that has no room for the next."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # Orbax's own sweep runs in the background, where it can remove the next save's folder.
        for unfinished in folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(f"the disk has {free / 1e6:.0f} MB free of {size / 1e6:.0f} needed")


def save(folder: Path, state: TrainState, progress: Progress) -> None:
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state),
        progress=ocp.args.JsonSave({"version": FORMAT_VERSION, **asdict(progress)}),
    )
    # Orbax logs a failed write with its traceback, and then raises it inside a ValueError.
    logger = logging.getLogger("absl")
    disabled, logger.disabled = logger.disabled, True
    with writing(folder):
        try:
            with _manager(folder) as manager:
                manager.save(progress.step, args=items, force=True)
        except ValueError as error:
            code = re.search(r"os_error_code='(\d+)'", str(error))
            raise OSError(os.strerror(int(code[1])) if code else str(error)) from error
        finally:
            logger.disabled = disabled


def restore(folder: Path, step: int, shapes: TrainState) -> tuple[TrainState, Progress]:
    """A step's state, placed as `shapes` say, whatever devices it was saved from."""
    try:
        with _manager(folder) as manager:
            small = ocp.args.Composite(progress=ocp.args.JsonRestore())
            values = manager.restore(step, args=small).progress
            check_version(folder, values.pop("version", None), FORMAT_VERSION)
            progress = Progress(**values | {"position": DataPosition(**values["position"])})
            large = ocp.args.Composite(state=ocp.args.StandardRestore(shapes))
            return manager.restore(step, args=large).state, progress
    except StorageError:
        raise
    except Exception as error:  # Orbax raises nothing narrower.
        raise StorageError(
            f"The checkpoint in {folder} is damaged ({error!s:.200}). To go on from the "
            "exported weights, give this run's folder as the draft of a new run."
        ) from error


def _manager(folder: Path) -> contextlib.closing[ocp.CheckpointManager]:
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    return contextlib.closing(ocp.CheckpointManager(folder, options=options))
