"""Turns a command's errors, warnings and logs into plain lines on standard error."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

from rich.console import Console

from specjax.cli import streams
from specjax.cli.output import note
from specjax.cli.streams import for_styles
from specjax.errors import SpecjaxError
from specjax.machine import is_out_of_memory
from specjax.waiting import DISPLAY, Display


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """An error that the user can mend becomes one message and status 1, with no traceback."""
    with streams.messages_to(sys.stderr), _logs_shown(), _waits_shown(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(f"Warning: {_one_line(message)}")
        try:
            with streams.results_to(sys.stdout):
                yield
        except Exception as error:
            if (message := _explanation(error)) is None:
                raise
            note(f"Error: {message}")
            sys.exit(1)


def _explanation(error: Exception) -> str | None:
    """None for a fault in specjax itself, whose traceback is worth having."""
    if isinstance(error, SpecjaxError):
        return str(error)
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror or _one_line(error)}."
    if is_out_of_memory(error):
        details = f" ({_one_line(error):.200})" if str(error) else ""
        return f"There is not enough memory{details}. Use a smaller batch, budget or model."
    return None


def _one_line(message: object) -> str:
    return " ".join(str(message).splitlines())


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextlib.contextmanager
def _logs_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("specjax"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False  # importing the trainer's libraries gives the root logger a handler
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


class _Inline(Display):
    """Shows a wait at the cursor and then rubs it out, so that streamed text goes on unbroken."""

    def show(self, what: str, seconds: int) -> None:
        self._write(f"\x1b7\x1b[?7l\x1b[2m [{what}: {seconds} s]\x1b[0m\x1b[?7h\x1b8")

    def clear(self) -> None:
        self._write("\x1b[K")

    def _write(self, codes: str) -> None:
        """The codes save the cursor, stop wrapping and dim the text, and then undo all three."""
        print(codes, end="", file=for_styles(sys.stderr), flush=True)


@contextlib.contextmanager
def _waits_shown() -> Iterator[None]:
    console = Console(stderr=True)
    live = console.is_terminal and not console.is_dumb_terminal
    before = DISPLAY.set(_Inline() if live else None)
    try:
        yield
    finally:
        DISPLAY.reset(before)
