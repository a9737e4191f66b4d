"""What a schema does for the share of valid JSON, and what it costs."""

import json
from pathlib import Path
from typing import Annotated

from interleaving import interleaved_timing
from typer import Option

import specjax
from specjax.cli import run
from specjax.generation.completion import total
from specjax.generation.records import as_record
from specjax.measure.auditing.records import read_records
from specjax.measure.auditing.validity import validity
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts

_SCHEMAS = Path(__file__).with_name("schemas.jsonl")


def main(
    target: str,
    draft: Annotated[str | None, Option(help="Time it too, as int8 and greedily.")] = None,
    prompts: Path = _SCHEMAS,
    samples: Annotated[int, Option(min=0, help="Of each schema, at temperature 1.")] = 20,
    max_new_tokens: int = 192,
) -> None:
    """Each prompt also states its schema, so that the free model has a fair chance."""
    examples = list(read_prompts(prompts))
    if not all(isinstance(e.prompt, str) and e.json_schema for e in examples):
        raise specjax.PromptError(f"Each line of {prompts} needs a prompt and a json_schema.")
    model, schemas = specjax.load(target), [example.json_schema for example in examples]
    told = (json.dumps(schema, ensure_ascii=False) for schema in schemas)
    chats = [
        as_chat(f"{example.prompt} Answer with JSON alone, valid against this schema: {schema}")
        for example, schema in zip(examples, told, strict=True)
    ]
    if samples:
        _count(model, chats * samples, schemas * samples, max_new_tokens)
    if draft:
        _time(model, specjax.load(draft, quantize="int8"), examples, max_new_tokens)


def _count(model, chats, schemas, budget):
    print("| Output | Completions | Finished | Of those, valid |\n|---|---|---|---|")
    options = {"temperature": 1.0, "seed": 0, "max_new_tokens": budget, "batch_size": 16}
    for name, given in ("constrained", specjax.PerPrompt(schemas)), ("free", None):
        outs = specjax.generate_batch(model, chats, json_schema=given, draft="lookup", **options)
        pairs = zip(outs, schemas, strict=True)
        ended = [as_record(o) | {"json_schema": s} for o, s in pairs if o.finish_reason == "stop"]
        valid = validity(read_records(ended))["responses"].valid if ended else 0
        print(f"| {name} | {len(outs)} | {len(ended)} | {valid} |", flush=True)


def _time(model, small, examples, budget):
    """Both kinds of text are cut to one length, for rounds of like cost."""
    variants = {"plain": {}, "k = 4": {"draft": small, "num_draft": 4}, "auto": {"draft": small}}
    runs = {(variant, kind): [] for variant in variants for kind in ("constrained", "free")}
    for example in examples:
        chat, schema = as_chat(example.prompt), example.json_schema
        out = specjax.generate(model, chat, draft=small, json_schema=schema, max_new_tokens=budget)
        kinds = {"constrained": {"json_schema": schema}, "free": {}}
        length = {"max_new_tokens": len(out.tokens)}
        each = {(variant, kind): variants[variant] | kinds[kind] | length for variant, kind in runs}
        for name, stats in interleaved_timing(model, [chat], each):
            runs[name].append(stats)
    print("| Drafts | Output | A round, ms | Tokens a round | Over plain |\n|---|---|---|---|---|")
    for (variant, kind), parts in runs.items():
        stats, plain = total(parts), total(runs["plain", kind])
        figures = 1e3 * stats.decode_seconds / stats.rounds, stats.tokens_per_round
        ratio = stats.tokens_per_second / plain.tokens_per_second
        print(f"| {variant} | {kind} | {figures[0]:.1f} | {figures[1]:.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    run(main)
