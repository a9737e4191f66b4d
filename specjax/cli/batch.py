"""`specjax generate --prompts FILE --out FILE`."""

from pathlib import Path
from time import perf_counter
from typing import Any

from specjax.cli.output import counted, note
from specjax.cli.pair import Pair
from specjax.errors import NumericalError, OptionError
from specjax.generation import PerPrompt
from specjax.generation.job import ROUNDS, Job
from specjax.generation.records import FORMAT_VERSION, SPEED_ONLY, Records, as_record, open_records
from specjax.generation.settings import is_lossy
from specjax.sampling.values import check_batch_size
from specjax.text.prompts import Example


def complete_file(
    pair: Pair, examples: list[Example], out: Path, batch_size: int, raw: bool, options: Any
) -> dict[str, Any]:
    """Checks every prompt, writes the records that `out` still lacks, and sums up."""
    check_batch_size(batch_size)
    if out.suffix == ".gz":
        raise OptionError(f"--out is written as plain JSON Lines, so it cannot be {out.name}.")
    prompts = [pair.wrap(example.prompt, raw) for example in examples]
    if any(example.tools for example in examples):
        options = options | {"template_args": _with_tools(options["template_args"], examples)}
    if any(example.json_schema is not None for example in examples):
        options = options | {"json_schema": schemas_of(examples, options["json_schema"])}
    requests = pair.prepare(prompts, options, [example.source for example in examples])
    pair, failures = pair.fetched(requests), dict[int, NumericalError]()
    may_change = () if is_lossy(options) else SPEED_ONLY
    hosts, opening = pair.hosts, open_records(out, prompts, options | pair.describe(), may_change)
    with hosts.entering(opening) as opened:
        records: Any = opened  # only the first host has them
        done = hosts.first(lambda: {index for index in range(len(prompts)) if index in records})
        if before := len(done):
            note(f"{out} already has {before} of the {len(prompts)} completions.")
        tokens, start = 0, perf_counter()
        if before < len(prompts):
            model, draft = pair.load()
            job = Job(model, requests, batch_size, options | {"draft": draft})
            ended = ((i, p.completion) for i, p in job.run(ROUNDS, done, failures) if p.completion)
            for index, completion in counted(ended, before, len(prompts), "prompts"):
                hosts.first(Records.append, records, index, as_record(completion))
                tokens += len(completion.tokens)
        hosts.first(Records.sort, records)
    if failures:
        raise NumericalError(
            f"{examples[min(failures)].source}: {failures[min(failures)]} "
            f"{out} has all but the {len(failures)} prompts that failed so."
        )
    written = {"written": len(prompts) - before, "new_tokens": tokens}
    summary = {"version": FORMAT_VERSION, "out": str(out), "prompts": len(prompts)}
    summary["lossy"] = is_lossy(options)
    return summary | written | {"seconds": perf_counter() - start}


def schemas_of(examples: list[Example], shared: Any) -> PerPrompt[Any]:
    return PerPrompt([shared if e.json_schema is None else e.json_schema for e in examples])


def _with_tools(shared: dict[str, Any] | None, examples: list[Example]) -> PerPrompt[Any]:
    return PerPrompt([(shared or {}) | {"tools": e.tools} if e.tools else shared for e in examples])
