"""Plots that are written whole or not at all. Matplotlib is slow to import, so it loads late."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from specjax.files import replacing

if TYPE_CHECKING:
    import matplotlib.axes

Axes: TypeAlias = "matplotlib.axes.Axes"


@contextlib.contextmanager
def panels(path: Path, rows: int, columns: int, width: float = 4.4) -> Iterator[list[Axes]]:
    """Yields a grid of axes in reading order, each `width` inches wide, then saves it as a PNG."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * columns, 3.8 * rows), layout="constrained")
    yield list(figure.subplots(rows, columns, squeeze=False).flat)
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=100)
