"""A run's log as TensorBoard's events."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specjax.errors import OptionError, needing_extra
from specjax.files import writing


class Board:
    """Making one touches no file."""

    def __init__(self, folder: str | Path) -> None:
        with needing_extra("tensorboard", "Logging to TensorBoard"):
            from tensorboardX import SummaryWriter
        if not isinstance(folder, str | Path):
            raise OptionError(f"tensorboard must be a folder, not {folder!r:.80}.")
        self._folder, self._kind = Path(folder).expanduser().absolute(), SummaryWriter
        self._writer: Any = None

    def make_folder(self) -> None:
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)

    def open(self, step: int) -> None:
        """TensorBoard hides what an earlier start wrote from this step on."""
        self.close()
        with writing(self._folder):
            self._writer = self._kind(str(self._folder), purge_step=step, flush_secs=10)

    def write(self, line: Mapping[str, Any]) -> None:
        figures = {name: x for name, x in line.items() if name not in ("version", "step")}
        for slot, share in enumerate(figures.pop("held_out_slots", []), 1):
            figures[f"held_out_slots/{slot}"] = share
        for name, value in figures.items():
            self._writer.add_scalar(name, value, line["step"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
