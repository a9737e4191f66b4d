"""The subcommands, gathered into one program."""

from typing import Annotated

import typer

import specjax
from specjax.cli.audit import audit
from specjax.cli.bench import bench
from specjax.cli.distill import distill
from specjax.cli.generate import generate
from specjax.cli.plan import plan
from specjax.cli.serve import serve
from specjax.cli.sweep import sweep

COMMANDS = {each.__name__: each for each in (generate, serve, bench, plan, distill, sweep, audit)}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in COMMANDS.values():
    app.command()(_command)


@app.callback(invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Speculative decoding for JAX: the target model's own output, sooner."""
    if version:
        print(f"specjax {specjax.__version__}")
        raise typer.Exit
