"""`specjax bench`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from specjax import measure
from specjax.cli import flags
from specjax.cli.output import print_json, share, verdict
from specjax.cli.pair import Pair, describe
from specjax.errors import PromptError
from specjax.measure.tasks import by_task, default_examples
from specjax.sampling import DEFAULT_NUM_DRAFT
from specjax.text.prompts import Example, read_prompts


def bench(
    context: typer.Context,
    target: flags.Target,
    draft: flags.Draft,
    prompts: Annotated[
        Path | None, typer.Option(help="A file of prompts, such as Spec-Bench's question.jsonl.")
    ] = None,
    field: Annotated[str | None, typer.Option(help="The field that holds each prompt.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most prompts of each task.")] = None,
    raw: flags.Raw = False,
    as_json: flags.Json = False,
    num_draft: flags.NumDraft = DEFAULT_NUM_DRAFT,
    verifier: flags.Verifier = "block",
    max_new_tokens: flags.MaxNewTokens = 96,
    temperature: flags.Temperature = 0.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    stop_tokens: flags.StopTokens = None,
    seed: flags.Seed = 0,
    revision: flags.Revision = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = "none",
    draft_quantize: flags.DraftQuantize = "auto",
    backend: flags.Backend = None,
) -> None:
    """Time plain against speculative decoding on the same prompts."""
    options = flags.decoding(context.params)
    groups = by_task(read_prompts(prompts, field) if prompts else default_examples())
    pair = Pair.open(**flags.models(context.params))
    pair.check(options)
    tasks = {
        task: [_encode(pair, example, raw) for example in itertools.islice(group, limit)]
        for task, group in groups.items()
    }
    longest = max(len(tokens) for group in tasks.values() for tokens in group)
    model, small = pair.load(longest + max_new_tokens)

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
        setup = {"target": describe(model), "draft": describe(small), "options": options}
        print_json(report.as_dict() | setup)
    else:
        print(f"Target {model}\nDraft  {small}, {num_draft} tokens a round")
        print(f"Device {report.device}; back end {report.backend}")
        Console(markup=False, emoji=False).print(_speeds(report), _passes(report))


def _encode(pair: Pair, example: Example, raw: bool) -> list[int]:
    try:
        return pair.encode(example.prompt, raw)
    except PromptError as error:
        raise PromptError(f"{example.source}: {error}") from None


def _table(first: str, *others: str) -> Table:
    columns = (Column(name, justify="right") for name in others)
    return Table(
        Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1)
    )


def _speeds(report: measure.Report) -> Table:
    names = "plain\ntokens/s", "with draft\ntokens/s", "speed-up", "alpha", "tokens\na round"
    table = _table("task", *names, "identical")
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
    table = _table("N tokens", "verify at once", "generate (N x one pass)")
    for n, seconds in report.pass_seconds.items():
        table.add_row(
            str(n), f"{seconds * 1e3:.1f} ms", f"{n * report.pass_seconds[1] * 1e3:.1f} ms"
        )
    return table
