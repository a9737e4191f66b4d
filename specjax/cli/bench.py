"""`specjax bench`."""

import itertools
from typing import Annotated

import typer

from specjax import measure
from specjax.cli import flags, output
from specjax.cli.pair import Pair
from specjax.errors import OptionError
from specjax.measure.tasks import by_task, read_examples

_SPEEDS = "plain\ntokens/s", "with draft\ntokens/s", "speed-up", "alpha", "tokens\na round"
_REQUESTS = "plain\ntokens/s", "with draft\ntokens/s", "speed-up"
_PROMPTS = "prompt, plain\ntokens/s", "with draft\ntokens/s"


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
    groups = {task: group[:limit] for task, group in by_task(read_examples(prompts, field)).items()}
    pair = Pair.open(models)
    tasks = {
        task: [pair.prompt_of(e, raw, options) for e in group] for task, group in groups.items()
    }
    examples = [*itertools.chain(*groups.values())]
    pair = pair.prepared([*itertools.chain(*tasks.values())], options, examples)
    model, draft = pair.load()
    with output.progress_bar(0, len(examples), "prompts") as advance:
        report = measure.bench(model, tasks, draft=draft, progress=advance, **options)
    if as_json:
        return output.print_json(report.as_dict() | pair.describe() | {"options": options})
    tree = f", tree of {options['tree']}" if options["tree"] else ""
    print(f"Target {model}\nDraft  {draft}, k = {options['num_draft']}{tree}")
    print(f"Device {report.device}; back end {report.backend}")
    _print_tables(report)


def _print_tables(report: measure.Report) -> None:
    parts = [*report.tasks.items(), ("overall", report.overall)]
    speeds, requests = (itertools.starmap(cells, parts) for cells in (_speed_cells, _request_cells))
    output.print_table(["decoding", *_SPEEDS, "identical"], *speeds)
    output.print_table(["whole request", *_REQUESTS, *_PROMPTS], *requests)
    ms = {n: 1e3 * seconds for n, seconds in report.pass_seconds.items()}
    passes = ([str(n), f"{ms[n]:.1f} ms", f"{n * ms[1]:.1f} ms"] for n in ms)
    output.print_table(["N tokens", "verify at once", "generate (N x one pass)"], *passes)
    if report.overall.speculative.lossy:
        print(f"Lossy: {output.format_distance(report.overall.speculative)}.")


def _speed_cells(task: str, part: measure.Comparison) -> list[str]:
    return [
        task,
        f"{part.plain.tokens_per_second:.1f}",
        f"{part.speculative.tokens_per_second:.1f}",
        f"{part.speedup:.2f}x",
        output.format_ratio(part.speculative.alpha),
        f"{part.speculative.tokens_per_round:.2f}",
        output.format_match(part.identical),
    ]


def _request_cells(task: str, part: measure.Comparison) -> list[str]:
    sides = part.plain, part.speculative
    return [
        task,
        *(output.format_rate(side.request_tokens_per_second) for side in sides),
        f"{output.format_ratio(part.request_speedup)}x",
        *(output.format_rate(side.prompt_tokens_per_second) for side in sides),
    ]
