"""`specjax plan`."""

import dataclasses
from typing import Annotated

import typer

from specjax import measure
from specjax.cli import flags
from specjax.cli.output import format_ratio, note, print_json, print_table, unused
from specjax.cli.pair import Pair
from specjax.files import require_writable
from specjax.measure import planning
from specjax.measure.tasks import interleave_tasks, read_examples

_MAX_PROMPTS = 200
"""Every prompt is checked first, so a long file is cut. A trial has time for far fewer."""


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
    plot: flags.Plot = None,
    raw: flags.Raw = False,
    as_json: flags.Json = False,
) -> None:
    """Try drafters for a minute or two, and advise which to use, if any."""
    options, ks = decoding.options(), num_draft or planning.NUM_DRAFTS
    require_writable(plot := unused(plot, "plan.png"))
    del options["num_draft"]
    planning.check_trial(ks, seconds, options)
    examples = interleave_tasks(read_examples(prompts, field))[:_MAX_PROMPTS]
    pairs = {name: Pair.open(dataclasses.replace(models, draft=name)) for name in draft}
    first = pairs.pop(draft[0])
    asked = [first.prompt_of(example, raw, options) for example in examples]
    model, small = first.prepared(asked, options, examples).load()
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
            _print_candidate(name, part)
        print(found.advice, flush=True)
    found.plot(plot)
    note(f"The plot is in {plot}.")


def _print_candidate(name: str, part: measure.Candidate) -> None:
    print(f"\n{name}: alpha {format_ratio(part.alpha)}, cost {part.cost:.3f} of a plain step")
    if part.shared_vocabulary is not None:
        print(
            f"Its tokenizer differs. It can draft {part.shared_vocabulary:.0%} of the target's "
            f"vocabulary, and {part.shared_text:.0%} of the tokens that the target wrote here."
        )
    ks = sorted({*part.predicted, *part.measured}, key=lambda k: (isinstance(k, str), k))
    lines: dict[str, dict] = {"predicted": part.predicted, "measured": part.measured}
    cells = ([label, *(format_ratio(line.get(k)) for k in ks)] for label, line in lines.items())
    print_table(["speed-up at k", *map(str, ks)], *cells)
