"""Plots, written whole or not at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.files import replacing


@contextlib.contextmanager
def panels(path: Path, rows: int, columns: int, width: float = 4.4) -> Iterator[list[Any]]:
    """Axes to draw on, row by row, which are then saved as a PNG."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(width * columns, 3.8 * rows), layout="constrained")
    yield list(figure.subplots(rows, columns, squeeze=False).flat)
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=100)
