"""`specjax generate --prompts FILE --out FILE`."""

from datetime import datetime
from pathlib import Path
from time import perf_counter
from typing import Any, cast

from specjax.cli.output import counted, note
from specjax.cli.pair import Pair
from specjax.errors import OptionError
from specjax.generation import PerPrompt
from specjax.generation.job import Failures, Job
from specjax.generation.records import (
    FORMAT_VERSION,
    SPEED_ONLY,
    Records,
    as_record,
    check_destination,
    has_result,
    open_records,
)
from specjax.generation.settings import is_lossy
from specjax.sampling.values import check_whole
from specjax.text.chat import ChatOptions
from specjax.text.prompts import Example


def complete_file(
    pair: Pair, examples: list[Example], out: Path, size: int, raw: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """Checks every prompt, and writes the records that `out` lacks, `size` prompts at a time.

    Returns the summary that `--json` prints.
    """
    check_whole("batch_size", size, least=1)
    if out.suffix == ".gz":
        raise OptionError(f"--out is written as plain JSON Lines, so it cannot be {out.name}.")
    hosts = pair.target.storage.placement.hosts
    hosts.first(check_destination, out)
    prompts = [pair.prompt_of(example, raw, options) for example in examples]
    if any(example.template_args for example in examples):  # so that each record has its own
        own = [ChatOptions.of(options, prompt).template_args for prompt in prompts]
        options = options | {"template_args": PerPrompt(own)}
    if any(example.json_schema is not None for example in examples):
        options = options | {"json_schema": schemas_of(examples, options["json_schema"])}
    dated = {"created": datetime.now().astimezone().isoformat()} if pair.writes_date else {}
    pair, failures = pair.prepared(prompts, options, examples), Failures()
    setup, may_change = options | pair.describe(), () if is_lossy(options) else SPEED_ONLY
    with hosts.entering(open_records(out, prompts, setup, may_change, has_result)) as held:
        records = cast(Records, held)  # only the first host has them, and only it uses them
        done = hosts.first(lambda: {index for index in range(len(prompts)) if index in records})
        if done:
            note(f"{out} already has {len(done)} of the {len(prompts)} completions.")
        tokens, start = 0, perf_counter()
        if len(done) < len(prompts):
            model, draft = pair.load()
            job = Job(model, pair.requests, size, options | {"draft": draft})
            ended = ((i, p.completion) for i, p in job.run(None, done, failures) if p.completion)
            for index, completion in counted(ended, len(done), len(prompts), "prompts"):
                hosts.first(Records.append, records, index, as_record(completion) | dated)
                tokens += len(completion.tokens)
        hosts.first(Records.sort, records)
    if failures:
        raise type(failures[min(failures)])(
            f"{examples[min(failures)].source}: {failures[min(failures)]} "
            f"{out} has all but the {len(failures)} prompts that failed so."
        )
    summary = {"version": FORMAT_VERSION, "out": str(out), "prompts": len(prompts)}
    summary |= {"lossy": is_lossy(options), "written": len(prompts) - len(done)}
    return summary | {"new_tokens": tokens, "seconds": perf_counter() - start}


def schemas_of(examples: list[Example], shared: object) -> PerPrompt[object]:
    """Each example's own schema, or else the shared one."""
    return PerPrompt([shared if e.json_schema is None else e.json_schema for e in examples])
