"""`specjax plan`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from specjax import measure
from specjax.cli import flags
from specjax.cli.output import new_table, note, print_json, share, unused
from specjax.cli.pair import Pair
from specjax.measure import planning
from specjax.measure.tasks import read_examples, spread

_MOST_PROMPTS = 200


@flags.grouped(max_new_tokens=planning.NEW_TOKENS, seed=0)
def plan(
    models: flags.Models,
    draft: Annotated[list[str], typer.Option(help="A model, lookup, or MODEL+lookup. Repeatable.")],
    decoding: flags.Decoding,
    num_draft: Annotated[
        list[int] | None, typer.Option(help="A k to measure, in place of 1, 2 and 4. Repeatable.")
    ] = None,
    prompts: flags.Prompts = None,
    field: flags.Field = None,
    seconds: Annotated[
        float, typer.Option(help="Start no prompt after decoding for this long.")
    ] = planning.SECONDS,
    plot: Annotated[
        Path | None, typer.Option(help="A new PNG file. By default plan.png, or plan-2.png, ...")
    ] = None,
    raw: flags.Raw = False,
    as_json: flags.Json = False,
) -> None:
    """Try drafters for a minute or two, and advise which to use, if any."""
    options, ks, plot = (
        decoding.options(),
        num_draft or planning.NUM_DRAFTS,
        unused(plot, "plan.png"),
    )
    del options["num_draft"]
    planning.check_trial(ks, seconds)
    planning.check_exact(options)
    examples = spread(read_examples(prompts, field))
    examples = examples[:_MOST_PROMPTS]
    pairs = {name: Pair.open(dataclasses.replace(models, draft=name)) for name in draft}
    first = pairs.pop(draft[0])
    asked = [first.wrap(example.prompt, raw) for example in examples]
    requests = first.prepare(asked, options, [example.source for example in examples])
    model, small = first.fetched(requests).load()
    drafts = {draft[0]: small} | {name: pair.load_draft() for name, pair in pairs.items()}

    found = measure.plan(
        model, drafts, asked, num_drafts=ks, seconds=seconds, progress=note, **options
    )
    if as_json:
        print_json(found.as_dict() | {"target": model.name, "plot": str(plot), "options": options})
    else:
        print(f"Target {model}\nDevice {found.device}")
        print(
            f"Plain  {found.plain.tokens_per_second:.1f} tokens/s, "
            f"over {found.plain.new_tokens} tokens of {found.prompts} prompt(s)"
        )
        for name, part in found.candidates.items():
            print(f"\n{name}: alpha {share(part.alpha)}, cost {part.cost:.3f} of a plain step")
            Console(markup=False, emoji=False).print(_speedups(part))
        print(found.advice, flush=True)
    found.plot(plot)
    note(f"The plot is in {plot}.")


def _speedups(part: measure.Candidate) -> Table:
    ks = sorted({*part.predicted, *part.measured}, key=lambda k: (isinstance(k, str), k))
    table = new_table("speed-up at k", *map(str, ks))
    for name, row in {"predicted": part.predicted, "measured": part.measured}.items():
        table.add_row(name, *(share(row.get(k)) for k in ks))  # type: ignore[attr-defined]
    return table
