"""The state of training on disk, through Orbax. The last one goes only when the next is whole."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jax.sharding import Mesh

from specjax.distill.data.feed import Position
from specjax.distill.step import TrainState
from specjax.errors import StorageError
from specjax.files import check_version, writing
from specjax.hosts import Hosts
from specjax.mesh import shardings, state_specs

FORMAT_VERSION = 1


@dataclass
class Progress:
    """All of a run's state that is not an array."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    """Spent training."""
    position: Position = field(default_factory=Position)


class Checkpoints:
    """Every host calls each method, and saves or restores its own shards."""

    def __init__(self, folder: Path, mesh: Mesh | None = None) -> None:
        self._folder, self._mesh, self._hosts = folder.resolve(), mesh, Hosts.of(mesh)

    def latest(self) -> int | None:
        if not self._hosts.first(self._folder.exists):
            return None
        with self._manager() as manager:
            return self._hosts.first(manager.latest_step)

    def save(self, state: TrainState, progress: Progress) -> None:
        if self.latest() == progress.step:
            return
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state),
            progress=ocp.args.JsonSave({"version": FORMAT_VERSION, **asdict(progress)}),
        )
        self._hosts.first(self._make_room, sum(leaf.nbytes for leaf in jax.tree.leaves(state)))
        with writing(self._folder), _as_os_errors(), self._manager() as manager:
            manager.save(progress.step, args=items, force=True)

    def _make_room(self, size: int) -> None:
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            # Orbax's own sweep runs in the background, where it can remove the next save's folder.
            for unfinished in self._folder.glob("*.orbax-checkpoint-tmp*"):
                shutil.rmtree(unfinished, ignore_errors=True)
            if size > (free := shutil.disk_usage(self._folder).free):
                raise OSError(f"the disk has {free / 1e6:.0f} MB free of {size / 1e6:.0f} needed")

    def restore(self, shapes: TrainState) -> tuple[TrainState, Progress]:
        """The latest state, on the mesh or the default device, wherever it was saved from."""
        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        places = jax.tree.map(lambda _: here, shapes)
        if self._mesh is not None:
            places = shardings(self._mesh, state_specs(self._mesh, shapes))
        wanted = jax.tree.map(
            lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), shapes, places
        )
        try:
            values = self._read(progress=ocp.args.JsonRestore()).progress
            check_version(self._folder, values.pop("version", None), FORMAT_VERSION)
            progress = Progress(**values | {"position": Position(**values["position"])})
            return self._read(state=ocp.args.StandardRestore(wanted)).state, progress
        except StorageError:
            raise
        except Exception as error:  # Orbax raises nothing narrower.
            raise StorageError(
                f"The checkpoint in {self._folder} is damaged ({error!s:.200}). To go on from the "
                "exported weights, give this run's folder as the draft of a new run."
            ) from error

    def _read(self, **items: Any) -> Any:
        with self._manager() as manager:
            return manager.restore(
                self._hosts.first(manager.latest_step), args=ocp.args.Composite(**items)
            )

    def _manager(self) -> Any:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
        return contextlib.closing(ocp.CheckpointManager(self._folder, options=options))


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Orbax logs a failed write with its traceback, and then raises it inside a ValueError."""
    logger = logging.getLogger("absl")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    except ValueError as error:
        code = re.search(r"os_error_code='(\d+)'", str(error))
        raise OSError(os.strerror(int(code[1])) if code else str(error)) from error
    finally:
        logger.disabled = disabled
