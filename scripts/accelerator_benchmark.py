"""Decoding and training against the hardware's limits. It needs no network and no install."""

import os
import sys
import traceback
from pathlib import Path
from time import perf_counter
from typing import Annotated

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for transformers
# Otherwise XLA runs no CUDA graph while it is traced, and the trace would show waits that are not.
os.environ["XLA_FLAGS"] = "--xla_enable_command_buffers_during_profiling=true " + os.getenv(
    "XLA_FLAGS", ""
)

import jax
from accelerator import decoding, limits, peer, report, shapes, tracing, training
from typer import Option

import specjax
from specjax.cli import run
from specjax.cli.output import note, unused
from specjax.files import write_json
from specjax.machine import default_device, device_name
from specjax.measure.planning import check_trial
from specjax.measure.tasks import default_examples
from specjax.models.checkpoint import Checkpoint
from specjax.models.loading import Storage, read_model
from specjax.text.chat import as_chat

FORMAT_VERSION = 1


def main(
    pair: Annotated[
        list[str] | None,
        Option(help="llama, qwen, llama-70b, experts, hybrid or tiny. Repeatable."),
    ] = None,
    target: Annotated[str | None, Option(help="Or a real checkpoint, with --draft.")] = None,
    draft: str | None = None,
    out: Annotated[Path | None, Option(help="A new folder. By default benchmark/.")] = None,
    batch: Annotated[list[int], Option(min=1, help="Repeatable.")] = [1, 16],  # noqa: B006
    k: Annotated[list[int], Option(help="Repeatable.")] = [2, 4, 8],  # noqa: B006
    mesh: Annotated[str | None, Option(help="Such as data=2,model=4.")] = None,
    quantize: Annotated[str | None, Option(help="int8 or int4.")] = None,
    attention: Annotated[str | None, Option(help="xla, pallas, cudnn or hopper.")] = None,
    minutes: Annotated[float, Option(min=0, help="What would not end by then is skipped.")] = 8.0,
    trace: Annotated[bool, Option(help="Also write a profiler trace of decoding.")] = False,
) -> None:
    """Random weights by default: both 8B pairs on an accelerator, and the tiny one on a CPU."""
    started, out, ks = perf_counter(), unused(out, "benchmark"), sorted(set(k))
    check_trial(ks, 1)
    jax.config.update("jax_enable_compilation_cache", False)  # compiling is measured
    pairs = _pairs(pair, target, draft)
    heavy, light = (
        Storage.choose("bfloat16", quantize, "jax", mesh, *rest)
        for rest in [(False, attention), (True, None if attention == "pallas" else attention)]
    )
    make = (lambda n, s: read_model(Checkpoint.open(n), s)) if target else shapes.random_model
    peaks = limits.limits()
    document = {"version": FORMAT_VERSION, "device": device_name(), "jax": jax.__version__}
    document |= {"mesh": mesh, "quantize": quantize, "limits": peaks, "pairs": []}
    document |= {"weights": "real" if target else "random"}
    for number, names in enumerate(pairs, 1):
        found = dict(zip(("target", "draft"), names, strict=True)) | {"decoding": [], "skipped": []}
        document["pairs"].append(found)
        print(f"\n{names[0]} with {names[1]}, {document['weights']} weights", flush=True)
        deadline = started + 60 * minutes * number / len(pairs)
        models = make(names[0], heavy), make(names[1], light)
        for _ in _measure(found, *models, batch, ks, peaks, deadline):
            found["peak_bytes"], document["seconds"] = limits.peak_bytes(), perf_counter() - started
            write_json(out / "results.json", document)
        print(f"Peak memory so far: {found['peak_bytes'] / 1e9:.1f} GB.")
        if trace:
            _trace(out / "trace", *models, ks[len(ks) // 2])
        del models
    report.plot(out / "results.png", document["pairs"])
    note(f"The results are in {out}.")
    if any(part["failed"] for found in document["pairs"] for part in found["skipped"]):
        sys.exit(1)


def _pairs(names, target, draft) -> list[tuple[str, str]]:
    if bool(target) != bool(draft) or (target and names):
        raise specjax.OptionError("Give --target with --draft, or else --pair.")
    names = names or (["tiny"] if default_device().platform == "cpu" else ["llama", "qwen"])
    return [(target, draft)] if target else list(map(shapes.pair_named, names))


def _measure(found, target, draft, batches, ks, peaks, deadline):
    """The most wanted first. A part starts only if it is likely to end in time."""
    is_random = not target.description.folders
    config = shapes.fields(target.name) if is_random else target.name
    bandwidth, k = peaks["bytes_per_second"], ks[len(ks) // 2]
    first, *others = (
        (f"batch {size}", report.decoding, decoding.measure, target, draft, size, ks, bandwidth)
        for size in batches
    )
    branches = not target.why_no_trees
    parts = [
        first,
        ("trace", report.traced, tracing.measure, target, draft, batches[0], k),
        *[("tree", report.tree, decoding.with_a_tree, target, draft, batches[0], k)] * branches,
        ("long context", report.long, decoding.at_length, target, draft, batches[0], k, bandwidth),
        ("stream", report.stream, decoding.streamed, target, draft, k),
        ("training", report.training, training.measure, draft, target.mesh, peaks["flops"]),
        *[("block drafter", report.block, _with_a_block, target, batches[0])] * is_random,
        *others,
        *[("real", report.real, _real, target, draft)] * bool(target.tokenizer),
        ("transformers", report.peer, lambda: peer.measure(config, deadline - perf_counter())),
        *[("auto", report.auto, decoding.under_auto, target, draft, batches[0])] * is_random,
    ]
    longest = 0.0
    for name, show, measure, *arguments in parts:
        start = perf_counter()
        try:
            needed = {"training": min(longest, 45), "trace": 0, "transformers": 0}.get(
                name, longest
            )
            if longest and start + needed > deadline:
                raise TimeoutError("it would run out of time")
            result = measure(*arguments)
        except Exception as error:  # the other parts still run
            too_large = isinstance(error, specjax.ModelError) or "RESOURCE_EXHAUSTED" in str(error)
            failed = not (too_large or isinstance(error, TimeoutError))
            found["skipped"].append({"part": name, "reason": str(error)[:300], "failed": failed})
            if failed:
                traceback.print_exc()
            print(f"Skipped {name}: {error!s:.300}", flush=True)
        else:
            found |= (
                {"decoding": [*found["decoding"], result]} if "batch" in name else {name: result}
            )
            print(show(result), flush=True)
        longest = max(longest, perf_counter() - start)
        yield


def _with_a_block(target, batch: int) -> dict:
    head = shapes.random_block(target.name, Storage.choose(target.dtype, target.quantize, "jax"))
    return decoding.with_a_block(target, head, batch)


def _real(target, draft) -> dict:
    texts = [example.prompt for example in default_examples()]
    prompts = list(map(as_chat, texts)) if target.tokenizer.chat_template else texts
    return specjax.bench(target, prompts, draft=draft, max_new_tokens=96).overall.as_dict()


def _trace(folder: Path, target, draft, k: int) -> None:
    options = {"draft": draft, "num_draft": k, "verifier": decoding.Synthetic(0.7)}
    options |= {"temperature": 1.0, "max_new_tokens": 32}
    specjax.generate(target, [0, 1], **options)
    with jax.profiler.trace(folder):
        specjax.generate(target, [0, 1], **options)


if __name__ == "__main__":
    run(main)
