"""`specjax audit`."""

import functools
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from specjax.cli import flags
from specjax.cli.output import counted, note, print_json, unused
from specjax.errors import OptionError
from specjax.files import read_json
from specjax.generation import PerPrompt
from specjax.measure.auditing.auditor import LEVEL, check_level, examine
from specjax.measure.auditing.claims import Sampler, entries, read_claims
from specjax.measure.auditing.report import FORMAT_VERSION, LIMITS, Audit, title
from specjax.measure.auditing.validity import Validity, validity
from specjax.measure.endpoint.speeds import speeds
from specjax.models.checkpoint import Checkpoint
from specjax.models.loading import Storage, read_model
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts

STATUS = {"consistent": 0, "inconsistent": 3, "inconclusive": 4}

_reference = functools.partial(Option, rich_help_panel="The reference")
_asking = functools.partial(Option, rich_help_panel="Collecting from an endpoint")


def audit(
    file: Annotated[Path, Argument(help="Records of completions. --endpoint writes them here.")],
    target: Annotated[str | None, _reference(help="The model that is claimed.")] = None,
    revision: Annotated[str | None, _reference(help="Its branch, tag or commit.")] = None,
    dtype: Annotated[str | None, _reference(help="float32, bfloat16 or float16.")] = None,
    backend: Annotated[str | None, _reference(help="auto, jax or native.")] = None,
    level: Annotated[float, Option(help="The chance of a false alarm to allow.")] = LEVEL,
    plot: Annotated[
        Path | None, Option(help="A new PNG file. By default audit.png, or audit-2.png, ...")
    ] = None,
    as_json: flags.Json = False,
    endpoint: Annotated[str | None, _asking(help="An OpenAI-compatible API's URL.")] = None,
    model: Annotated[str | None, _asking(help="The model's name there.")] = None,
    prompts: Annotated[Path | None, _asking(help="A file of prompts.")] = None,
    field: Annotated[str | None, _asking(help="The field that holds each prompt.")] = None,
    raw: Annotated[bool, _asking("--raw", help="Use the text API, not the chat one.")] = False,
    temperature: Annotated[
        list[float] | None, _asking(help="Repeatable.", show_default="1")
    ] = None,
    top_k: Annotated[int | None, _asking(help="Sent if given. 0 or -1 asks for none.")] = None,
    top_p: Annotated[float | None, _asking(help="Sent if given. 1 asks for none.")] = None,
    min_p: Annotated[float | None, _asking(help="Sent if given. 0 asks for none.")] = None,
    max_new_tokens: Annotated[int | None, _asking(show_default="256")] = None,
    json_schema: Annotated[
        Path | None, _asking(metavar="FILE", help="For prompts that have no schema of their own.")
    ] = None,
    key_env: Annotated[
        str | None, _asking(help="The variable that holds the key.", show_default="OPENAI_API_KEY")
    ] = None,
    timeout: Annotated[float | None, _asking(help="Seconds a request.", show_default="120")] = None,
    retries: Annotated[int | None, _asking(help="For each prompt.", show_default="4")] = None,
    max_requests: Annotated[int | None, _asking(help="With retries.", show_default="500")] = None,
) -> None:
    """Test whether completions were sampled from a model with the settings claimed.

    The exit status is 0 for consistent, 3 for inconsistent and 4 for inconclusive.
    """
    how = {"temperatures": temperature or None, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    how |= {"max_new_tokens": max_new_tokens, "key_env": key_env, "timeout": timeout}  # type: ignore[dict-item]
    how |= {"retries": retries, "max_requests": max_requests}
    given: Any = {name: value for name, value in how.items() if value is not None}
    if not endpoint and (given or model or prompts or field or raw or json_schema):
        raise OptionError("Those flags need --endpoint. A file's settings are in its records.")
    if not target and (revision or dtype or backend or plot):
        raise OptionError("--revision, --dtype, --backend and --plot need --target.")
    check_level(level)
    plot, storage = unused(plot, "audit.png"), Storage.choose(dtype, None, backend)
    reference = Checkpoint.open(target, revision) if target else None
    if reference:
        reference.description.require_whole()
    if endpoint:
        if not (model and prompts):
            raise OptionError("--endpoint needs --model and --prompts.")
        examples, shared = (
            list(read_prompts(prompts, field)),
            json_schema and read_json(json_schema),
        )
        asked = [e.prompt if raw else as_chat(e.prompt) for e in examples]
        schemas = [shared if e.json_schema is None else e.json_schema for e in examples]
        given |= {
            "json_schema": PerPrompt(schemas),
            "tools": PerPrompt([e.tools for e in examples]),
        }
        _collect(endpoint, model, asked, file, given, part_will_do=bool(target))
    rates, shares = speeds(record for _, record in entries(file)), validity(file)
    if reference is None:
        return _show_without_verdict(rates, shares, file, as_json)
    claims = read_claims(reference.description, file)
    loaded = read_model(reference, storage)
    found = examine(loaded, counted(claims, 0, len(claims), "completions"), level)
    found = replace(found, validity=shares)
    if as_json:
        print_json(found.as_dict() | {"target": target, "speeds": rates, "plot": str(plot)})
    else:
        print(
            "\n".join([*_speed_lines(rates), *_validity_lines(shares), *_lines(found)]), flush=True
        )
    found.plot(plot)
    note(f"The plot is in {plot}.")
    raise typer.Exit(STATUS[found.verdict])


def _collect(url: str, model: str, asked: Any, file: Path, given: Any, part_will_do: bool) -> None:
    from specjax.measure.endpoint.collection import IncompleteError, collect  # slow to import

    progress = functools.partial(counted, what="requests")
    try:
        if left := collect(url, model, asked, file, progress=progress, **given):
            note(f"The cap on requests left {left} unasked. Run it again to ask for them.")
    except IncompleteError as error:
        if not part_will_do:
            raise
        note(f"Warning: {error}")


def _show_without_verdict(
    rates: Any, shares: dict[str, Validity], file: Path, as_json: bool
) -> None:
    if not (rates or shares):
        raise OptionError(
            f"{file} has no timed replies, schemas or tool calls, so it needs a --target."
        )
    if as_json:
        found = {"speeds": rates, "validity": {kind: asdict(x) for kind, x in shares.items()}}
        print_json({"version": FORMAT_VERSION, "verdict": None, **found})
    else:
        print("\n".join([*_speed_lines(rates), *_validity_lines(shares)]))


def _validity_lines(shares: dict[str, Validity]) -> Iterator[str]:
    for kind, found in shares.items():
        cut = f"; {found.cut_off} of the rest ran into the budget" if found.cut_off else ""
        counts = f"{found.valid} of {found.total} ({found.share:.1%})"
        yield f"Valid {kind.replace('_', ' ')}: {counts}{cut}."
        yield from (f"  {fault}" for fault in found.faults)


def _speed_lines(rates: list[dict[str, Any]]) -> list[str]:
    def speed(rate: dict[str, Any]) -> str:
        if rate["tokens_per_second"] is None:
            return f"{rate['characters_per_second']:.0f} characters/s (it counts no tokens)"
        error = "" if rate["error"] is None else f" ± {rate['error']:.1f}"
        return f"{rate['tokens_per_second']:.1f}{error} tokens/s"

    return [
        f"At temperature {r['temperature']:g}: {speed(r)}, over {r['requests']} requests."
        for r in rates
    ]


def _lines(found: Audit) -> list[str]:
    def wrapped(text: str, lead: str = "") -> str:
        return textwrap.fill(text, 100, initial_indent=lead, subsequent_indent=" " * len(lead))

    lines = []
    for part in found.parts:
        sizes = f"{part.tokens} tokens of {part.completions} completions"
        lines += [f"{title(part)}: {part.verdict}, on {sizes}."]
        for finding in part.findings:
            lead = f"  {'FAIL' if finding.flagged else 'ok':<5}{finding.name:<12}"
            lines += [wrapped(f"{finding.text} (p = {finding.p_value:.2g})", lead)]
        if part.fitted:
            lines += [f"  Best fit: {Sampler(*(part.fitted[name] for name in Sampler._fields))}."]
        if part.resolution and part.verdict == "consistent":
            lines += [f"  A temperature off by {part.resolution:.0%} would have shown."]
        lines += [wrapped(part.cause, "  ")] * (len(found.parts) > 1 and bool(part.cause)) + [""]
    verdict = f"Verdict: {found.verdict}, at a false-alarm level of {100 * found.level:g}%."
    return [*lines, *map(wrapped, [*found.remarks, f"{verdict} {found.cause}", LIMITS])]
