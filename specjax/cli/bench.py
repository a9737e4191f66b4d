"""`specjax bench`."""

import itertools
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from specjax import measure
from specjax.cli import flags
from specjax.cli.output import loss, new_table, print_json, share, verdict
from specjax.cli.pair import Pair
from specjax.errors import OptionError
from specjax.measure.tasks import by_task, read_examples


@flags.grouped(max_new_tokens=96, seed=0)
def bench(
    models: flags.Models,
    decoding: flags.Decoding,
    prompts: flags.Prompts = None,
    field: flags.Field = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most prompts of each task.")] = None,
    raw: flags.Raw = False,
    as_json: flags.Json = False,
) -> None:
    """Time plain against speculative decoding on the same prompts."""
    if models.draft is None:
        raise OptionError("bench needs a --draft to compare with plain decoding.")
    options = decoding.options()
    groups = by_task(read_examples(prompts, field))
    pair = Pair.open(models)
    tasks = {
        task: [pair.wrap(e.prompt, raw) for e in group[:limit]] for task, group in groups.items()
    }
    sources = [example.source for group in groups.values() for example in group[:limit]]
    pair = pair.fetched(pair.prepare([*itertools.chain(*tasks.values())], options, sources))
    model, small = pair.load()

    console = Console(stderr=True)
    # The bar is drawn between prompts only, so that no thread competes with what is timed.
    with Progress(console=console, auto_refresh=False, disable=not console.is_terminal) as bar:
        job = bar.add_task("Timing", total=sum(map(len, tasks.values())))
        report = measure.bench(
            model,
            tasks,
            draft=small,
            progress=lambda: bar.update(job, advance=1, refresh=True),
            **options,
        )
    if as_json:
        print_json(report.as_dict() | pair.describe() | {"options": options})
    else:
        print(f"Target {model}\nDraft  {small}, k = {options['num_draft']}")
        print(f"Device {report.device}; back end {report.backend}")
        Console(markup=False, emoji=False).print(_speeds(report), _passes(report))
        if report.overall.speculative.lossy:
            print(f"Lossy: {loss(report.overall.speculative)}.")


def _speeds(report: measure.Report) -> Table:
    names = "plain\ntokens/s", "with draft\ntokens/s", "speed-up", "alpha", "tokens\na round"
    table = new_table("task", *names, "identical")
    for task, part in [*report.tasks.items(), ("overall", report.overall)]:
        table.add_row(
            task,
            f"{part.plain.tokens_per_second:.1f}",
            f"{part.speculative.tokens_per_second:.1f}",
            f"{part.speedup:.2f}x",
            share(part.speculative.alpha),
            f"{part.speculative.tokens_per_round:.2f}",
            verdict(part.identical),
        )
    return table


def _passes(report: measure.Report) -> Table:
    table = new_table("N tokens", "verify at once", "generate (N x one pass)")
    for n, seconds in report.pass_seconds.items():
        table.add_row(
            str(n), f"{seconds * 1e3:.1f} ms", f"{n * report.pass_seconds[1] * 1e3:.1f} ms"
        )
    return table
