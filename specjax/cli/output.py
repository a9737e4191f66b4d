"""Results go to standard output, and everything else to standard error."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Column, Table

from specjax.files import to_json


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_as_notes() -> Iterator[None]:
    """Shows what the library logs before a long wait."""
    logger, handler = logging.getLogger("specjax"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def print_json(document: dict[str, Any]) -> None:
    print(to_json(document, indent=2))


def new_table(first: str, *others: str) -> Table:
    columns = (Column(name, justify="right") for name in others)
    return Table(
        Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1)
    )


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def verdict(identical: bool | None) -> str:
    return {True: "yes", False: "NO", None: "-"}[identical]
