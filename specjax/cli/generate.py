"""`specjax generate`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import specjax
from specjax.cli import flags
from specjax.cli.batch import complete_file
from specjax.cli.chat import converse
from specjax.cli.cluster import Cluster
from specjax.cli.output import format_distance, format_match, format_ratio, note, print_json
from specjax.cli.pair import Pair
from specjax.cli.printing import LEGEND, print_stream
from specjax.measure.comparison import Comparison, compare, should_match
from specjax.text.chat import Messages
from specjax.text.prompts import read_prompts

FORMAT_VERSION = 1

_BATCH_SIZE = 8
"""The same default as `specjax.generate_batch` has."""
_NEEDS = {
    "--prompts": "--out",
    "--out": "--prompts",
    "--field": "--prompts",
    "--batch-size": "--prompts",
    "--compare": "--draft",
    "--show-drafts": "--draft",
}
_EXCLUDES = {
    "--prompts": ("a prompt", "--chat", "--compare", "--show-drafts"),
    "--chat": ("--raw", "--json", "--compare", "--coordinator"),
    "--json": ("--show-drafts",),
}


@flags.grouped()
def generate(
    context: typer.Context,
    models: flags.Models,
    decoding: flags.Decoding,
    cluster: Cluster,
    prompt: Annotated[
        str | None, typer.Argument(help="A message, or with --raw the text to continue.")
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="Or a file of prompts.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="JSON Lines for their completions. Run again to resume.")
    ] = None,
    field: flags.Field = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Prompts decoded at once.", show_default=str(_BATCH_SIZE))
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Hold a conversation.")] = False,
    show_drafts: Annotated[
        bool, typer.Option("--show-drafts", help="Colour the drafts and the corrections.")
    ] = False,
    with_plain: Annotated[
        bool, typer.Option("--compare", help="Also decode without the draft, and compare.")
    ] = False,
    raw: flags.Raw = False,
    as_json: flags.Json = False,
) -> None:
    """Complete a prompt, a file of prompts, or the turns of a conversation."""
    _check_flags(context)
    options, examples = decoding.options(), list(read_prompts(prompts, field)) if prompts else []
    with cluster.joined(models.mesh) as mesh:
        pair = Pair.open(replace(models, mesh=mesh))
        if show_drafts:
            note(LEGEND)
        if out:
            size = _BATCH_SIZE if batch_size is None else batch_size
            _print_job(complete_file(pair, examples, out, size, raw, options), as_json)
        elif chat:
            converse(pair, prompt, options, show_drafts)
        else:
            _complete(pair, pair.wrap(prompt or "", raw), options, with_plain, show_drafts, as_json)


def _check_flags(context: typer.Context) -> None:
    """Refuses a flag that would have no effect."""
    changed = (p for p in context.command.params if context.params[str(p.name)] != p.default)
    given = {"a prompt" if flag.name == "prompt" else flag.opts[0] for flag in changed}
    for flag in sorted(given):
        if _NEEDS.get(flag, flag) not in given:
            raise specjax.OptionError(f"{flag} needs {_NEEDS[flag]}.")
        for other in given.intersection(_EXCLUDES.get(flag, ())):
            raise specjax.OptionError(f"{flag} cannot be used with {other}.")
    if not given & {"a prompt", "--prompts", "--chat"}:
        raise specjax.OptionError("Give a prompt, a file of them with --prompts, or --chat.")
    if "--top-logprobs" in given and not given & {"--json", "--out"}:
        raise specjax.OptionError("--top-logprobs needs --json or --out to show them in.")


def _print_job(job: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(job)
    else:
        print(
            f"Wrote {job['written']} completions ({job['new_tokens']} tokens) to {job['out']} "
            f"in {job['seconds']:.1f} s. It now has all {job['prompts']}."
        )


def _complete(
    pair: Pair, prompt: str | Messages, options: Any, with_plain: bool, colour: bool, as_json: bool
) -> None:
    model, draft = pair.fetched(pair.prepare([prompt], options)).load()
    if as_json:
        out = specjax.generate(model, prompt, draft=draft, **options)
    else:
        pieces = specjax.stream(model, prompt, draft=draft, **options)
        out = print_stream(pieces, model.tokenizer if colour else None)
    comparison = None
    if with_plain:
        note("Decoding again, without the draft.")
        plain = specjax.generate(model, prompt, **options)
        comparison = compare([(plain, out)], should_match(options))
    if as_json:
        document = {"version": FORMAT_VERSION, **asdict(out), "stats": out.stats.as_dict()}
        print_json(document | (comparison.as_dict() if comparison else {}))
    else:
        for label, value in _summary(out, comparison).items():
            print(f"{label:<18}{value}")


def _summary(out: specjax.Completion, comparison: Comparison | None) -> dict[str, str]:
    stats = out.stats
    lines = {"tokens": f"{stats.new_tokens} ({out.finish_reason})"}
    if stats.drafted:
        lines["acceptance"] = format_ratio(stats.alpha)
        lines["drafts kept"] = f"{stats.accepted} of {stats.drafted}"
        lines["tokens per round"] = f"{stats.tokens_per_round:.2f}"
    if stats.lossy:
        lines["lossy"] = format_distance(stats)
    compiling = f"after {stats.compile_seconds:.1f} s compiling"
    lines["first token"] = f"{stats.time_to_first_token:.2f} s, {compiling}"
    lines["speed"] = f"{stats.tokens_per_second:.1f} tokens/s"
    if comparison:
        lines["plain decoding"] = f"{comparison.plain.tokens_per_second:.1f} tokens/s"
        lines["speed-up"] = f"{comparison.speedup:.2f}x"
        lines["texts match"] = format_match(comparison.identical)
        if comparison.identical is None:
            exact = "share their distribution, not their tokens"
            why = "differ by chance too" if stats.lossy else exact
            lines["texts match"] = f"not expected: sampled texts {why}"
    return lines
