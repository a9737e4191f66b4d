"""Results go to standard output, and everything else to standard error."""

import contextlib
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

from specjax.errors import StorageError
from specjax.files import to_json
from specjax.generation import Stats

T = TypeVar("T")

_LOG_SECONDS = 10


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


def counted(items: Iterable[T], done: int, total: int, what: str) -> Iterator[T]:
    """A bar on a terminal, and otherwise a line now and then. No thread competes with the work."""
    console, logged = Console(stderr=True), float("-inf")
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    hidden = not console.is_terminal
    with Progress(*columns, console=console, auto_refresh=False, disable=hidden) as bar:
        task = bar.add_task(what.capitalize(), completed=done, total=total)
        for count, item in enumerate(items, done + 1):
            bar.update(task, advance=1, refresh=True)
            if hidden and perf_counter() > logged + _LOG_SECONDS:
                note(f"{count} of {total} {what} done.")
                logged = perf_counter()
            yield item


def unused(given: Path | None, default: str) -> Path:
    """A name that overwrites nothing: for plan.png, plan-2.png if need be, and so on."""
    if given is None:
        first = Path(default)
        others = (first.with_stem(f"{first.stem}-{n}") for n in itertools.count(2))
        return next(path for path in itertools.chain([first], others) if not path.exists())
    if given.exists():
        raise StorageError(f"{given} exists. Give a new name.")
    return given


def print_json(document: dict[str, Any]) -> None:
    print(to_json(document, indent=2))


def new_table(first: str, *others: str) -> Table:
    columns = (Column(name, justify="right") for name in others)
    return Table(
        Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1)
    )


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def loss(stats: Stats) -> str:
    """What a lossy verifier cost."""
    return f"each token is {stats.distance_per_token:.3f} from the target's, in total variation"


def verdict(identical: bool | None) -> str:
    return {True: "yes", False: "NO", None: "-"}[identical]
