"""The `specjax` command. Each subcommand is a thin layer over a Python function."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

import specjax
from specjax.cli.audit import audit
from specjax.cli.bench import bench
from specjax.cli.distill import distill
from specjax.cli.generate import generate
from specjax.cli.output import logging_as_notes, note
from specjax.cli.plan import plan
from specjax.cli.programs import keep_compiled
from specjax.cli.sweep import sweep

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(generate)
app.command()(bench)
app.command()(plan)
app.command()(distill)
app.command()(sweep)
app.command()(audit)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"specjax {specjax.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Speculative decoding for JAX: the target model's own output, sooner."""


def main(arguments: list[str] | None = None) -> None:
    """The `specjax` command."""
    keep_compiled()
    with _plain_errors():
        app(arguments, prog_name="specjax")


def run(script: Callable[..., None]) -> None:
    """Runs a script's function as a command, whose flags are its arguments."""
    keep_compiled()
    with _plain_errors():
        typer.run(script)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """An error of the user's is one message and status 1, with no traceback."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), logging_as_notes():
        warnings.showwarning = lambda message, *_: note(f"Warning: {message}")
        try:
            yield
        except specjax.SpecjaxError as error:
            note(f"Error: {error}")
            sys.exit(1)
