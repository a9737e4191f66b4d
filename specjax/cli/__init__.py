"""The `specjax` command. Each subcommand is a thin layer over a Python function.

Nothing slow is imported at the top, so that Ctrl-C is handled from the first moment.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator


def main(arguments: list[str] | None = None) -> None:
    """Runs the `specjax` command, on the process's own arguments unless others are given."""
    with _as_command(whole_process=arguments is None):
        from specjax.cli.commands import app

        app(arguments, prog_name="specjax")


def run(script: Callable[..., None]) -> None:
    """Runs a script's function as a command, whose flags are its arguments."""
    with _as_command(whole_process=False):
        import typer

        typer.run(script)


@contextlib.contextmanager
def _as_command(whole_process: bool) -> Iterator[None]:
    try:
        from specjax import interrupts
        from specjax.cli import streams
    except KeyboardInterrupt:  # the handlers need a few modules of their own
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    streams.fill_closed()
    with interrupts.handled(whole_process):
        from specjax.cli.programs import keeping_compiled
        from specjax.cli.reporting import reported

        with reported(), keeping_compiled():
            yield


def __getattr__(name: str) -> object:
    """Gives the Typer `app`, or a subcommand's function, and imports them all to do so."""
    if name not in ("app", "audit", "bench", "distill", "generate", "plan", "serve", "sweep"):
        raise AttributeError(f"module 'specjax.cli' has no attribute {name!r}")
    from specjax.cli.commands import COMMANDS, app

    globals().update(COMMANDS, app=app)
    return globals()[name]
