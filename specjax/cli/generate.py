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
from specjax.cli.output import loss, note, print_json, share, verdict
from specjax.cli.pair import Pair
from specjax.cli.printing import LEGEND, print_stream
from specjax.measure.comparison import Comparison, compare, should_match
from specjax.text.prompts import read_prompts

FORMAT_VERSION = 1

_BATCH_SIZE = 8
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
    values = {"a prompt": prompt, "--prompts": prompts, "--out": out, "--field": field}
    values |= {"--batch-size": batch_size, "--draft": models.draft}  # type: ignore[dict-item]
    switches = {"--chat": chat, "--show-drafts": show_drafts, "--compare": with_plain}
    switches |= {"--raw": raw, "--json": as_json, "--top-logprobs": decoding.top_logprobs != 0}
    switches |= {"--coordinator": cluster.coordinator is not None}
    _check({n for n, v in values.items() if v is not None} | {n for n in switches if switches[n]})
    options, examples = decoding.options(), list(read_prompts(prompts, field)) if prompts else []
    with cluster.joined(models.mesh) as mesh:
        pair = Pair.open(replace(models, mesh=mesh))
        if show_drafts:
            note(LEGEND)
        if out:
            size = _BATCH_SIZE if batch_size is None else batch_size
            _report(complete_file(pair, examples, out, size, raw, options), as_json)
        elif chat:
            converse(pair, prompt, options, show_drafts)
        else:
            _complete(pair, pair.wrap(prompt or "", raw), options, with_plain, show_drafts, as_json)


def _check(given: set[str]) -> None:
    """Refuses a flag that would have no effect."""
    for flag in sorted(given):
        if _NEEDS.get(flag, flag) not in given:
            raise specjax.OptionError(f"{flag} needs {_NEEDS[flag]}.")
        for other in given.intersection(_EXCLUDES.get(flag, ())):
            raise specjax.OptionError(f"{flag} cannot be used with {other}.")
    if not given & {"a prompt", "--prompts", "--chat"}:
        raise specjax.OptionError("Give a prompt, a file of them with --prompts, or --chat.")
    if "--top-logprobs" in given and not given & {"--json", "--out"}:
        raise specjax.OptionError("--top-logprobs needs --json or --out to show them in.")


def _report(job: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(job)
    else:
        print(
            f"Wrote {job['written']} completions ({job['new_tokens']} tokens) to {job['out']} "
            f"in {job['seconds']:.1f} s. It now has all {job['prompts']}."
        )


def _complete(
    pair: Pair, prompt: Any, options: Any, with_plain: bool, show_drafts: bool, as_json: bool
) -> None:
    model, draft = pair.fetched(pair.prepare([prompt], options)).load()
    if as_json:
        out = specjax.generate(model, prompt, draft=draft, **options)
    else:
        pieces = specjax.stream(model, prompt, draft=draft, **options)
        out = print_stream(pieces, model.tokenizer if show_drafts else None)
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
        lines["acceptance"] = share(stats.alpha)
        lines["drafts kept"] = f"{stats.accepted} of {stats.drafted}"
        lines["tokens per round"] = f"{stats.tokens_per_round:.2f}"
    if stats.lossy:
        lines["lossy"] = loss(stats)
    lines["first token"] = (
        f"{stats.time_to_first_token:.2f} s, after {stats.compile_seconds:.1f} s compiling"
    )
    lines["speed"] = f"{stats.tokens_per_second:.1f} tokens/s"
    if comparison:
        lines["plain decoding"] = f"{comparison.plain.tokens_per_second:.1f} tokens/s"
        lines["speed-up"] = f"{comparison.speedup:.2f}x"
        sampled = "not expected: sampled texts " + (
            "differ by chance too" if stats.lossy else "share their distribution, not their tokens"
        )
        lines["texts match"] = (
            sampled if comparison.identical is None else verdict(comparison.identical)
        )
    return lines
