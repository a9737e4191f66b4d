"""What XLA makes of the round, prefill and the train step for an H100. It needs no GPU."""

import sys
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Annotated

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
# JAX looks for its plugin as it is imported. `make cuda-compiler` puts it here.
sys.path.append(str(Path(sys.path[0], "build/cuda", version("jaxlib"))))

import jax
from accelerator import compiler, hlo, programs, shapes, thunks
from typer import Option

import specjax
from specjax.cli import run
from specjax.files import to_json
from specjax.ops.hopper import OLDEST_JAX

PROGRAMS = "layer", "plain", "round", "auto", "prefill", "start", "train"


def main(
    pair: Annotated[str, Option(help="llama, qwen, llama-70b, experts, hybrid or tiny.")] = "llama",
    program: Annotated[
        list[str] | None, Option(help=f"Some of {', '.join(PROGRAMS)}. Repeatable.")
    ] = None,
    devices: Annotated[list[int], Option(min=1, max=8, help="Repeatable.")] = [1, 4],  # noqa: B006
    batch: Annotated[list[int], Option(min=1, help="Repeatable.")] = [1, 8],  # noqa: B006
    k: Annotated[int, Option(min=1, max=64)] = 4,
    tree: Annotated[int, Option(min=0, max=255, help="Drafts in a tree of depth k.")] = 0,
    layers: Annotated[int | None, Option(min=1, help="Fewer than the real, to be quick.")] = None,
    capacity: Annotated[int, Option(min=128, max=32768)] = 4096,
    prefill_capacity: Annotated[int, Option(min=128, max=32768)] = 32768,
    dtype: str = "bfloat16",
    quantize: Annotated[str | None, Option(help="int8 or int4.")] = None,
    attention: Annotated[str | None, Option(help="xla, cudnn or hopper.")] = None,
    block: Annotated[bool, Option("--block", help="A DSpark in place of the draft.")] = False,
    json: Annotated[bool, Option("--json", help="Print one JSON object a program.")] = False,
) -> None:
    """Compiles each program at a pair's real shapes, and reports what does not depend on timing."""
    names = shapes.pair_named(pair)
    if unknown := set(program or ()) - set(PROGRAMS):
        raise specjax.OptionError(f"--program is one of {', '.join(PROGRAMS)}, not {min(unknown)}.")
    if block and "train" in (program or PROGRAMS):
        raise specjax.OptionError("--block has no train step here. Choose others with --program.")
    if attention not in (None, "xla", "cudnn", "hopper"):
        raise specjax.OptionError(f"--attention on a GPU is xla, cudnn or hopper, not {attention}.")
    if attention == "hopper" and (jax.__version_info__ < OLDEST_JAX or max(devices) > 1):
        raise specjax.OptionError("--attention hopper needs JAX 0.11.2 or later, and --devices 1.")
    if jax.__version_info__ >= (0, 12) and attention != "xla":
        raise specjax.OptionError(
            "From JAX 0.12, compiling cuDNN's attention needs a GPU. Use JAX 0.10 or 0.11, or give "
            "--attention xla."
        )
    cards = compiler.h100s(max(devices))
    for count in devices:

        def build(layers=layers, count=count):
            return programs.Pair(names, cards[:count], dtype, quantize, attention, layers, block)

        measures = {
            "layer": lambda rows: _layer(build, rows, capacity, k + 1),
            "plain": lambda rows: _inspect(build().round(rows, capacity, 0), loops=1),
            "round": lambda rows: _inspect(build().round(rows, capacity, k, tree), loops=1),
            "auto": lambda rows: _inspect(build().round(rows, capacity, None, tree), loops=2),
            "prefill": lambda rows: _inspect(build().prefill(rows, prefill_capacity)),
            "start": lambda rows: _start(build(), rows, capacity),
            "train": lambda _: _inspect(build().train_step()),
        }
        for name in program or PROGRAMS:
            for rows in [None] if name == "train" else batch:
                found = {"program": name, "devices": count, "batch": rows} | measures[name](rows)
                print(
                    to_json(found | {"jax": jax.__version__}) if json else _text(found), flush=True
                )


def _inspect(lowered: programs.Lowered, loops: int = 0) -> dict:
    """A round lies within some `loops`, whose own tests are not counted. Auto's is its widest."""
    compiled = compiler.compile_for_gpu(lowered.program, lowered.options)
    program, part, host = hlo.Program(compiled.hlo), "ENTRY", thunks.parse(compiled.thunks)
    for _ in range(loops):
        part, host = program.main_loop(part), host.main_loop()
    outside = host.on_the_host()
    return {
        "temporary_bytes": compiled.temporary_bytes,
        "cache_bytes_copied": program.copied_bytes(lowered.caches),
        "weight_bytes_copied": program.copied_bytes(lowered.weights),
        "kernels": program.kernels(part),
        "graphs": outside.pop(thunks.GRAPH, 0),
        "waits": outside[thunks.LOOP] + outside[thunks.CONDITIONAL],
        "outside_graphs": dict(outside),
        "collectives": {name: n for name in hlo.COLLECTIVES if (n := program.count(name, part))},
        "sorts": program.count("sort") + compiled.hlo.count("DeviceRadixSort"),
        "tf32_products": program.rounded_products(),
        "compile_seconds": round(compiled.seconds, 1),
    }


def _start(pair: programs.Pair, batch: int, capacity: int) -> dict:
    """All that is traced and compiled before the first token under "auto", one after the other."""
    start = perf_counter()
    for lowered in pair.prefill(batch, capacity), pair.opening(batch, capacity):
        lowered.program.compile(lowered.options)
    return {"seconds_to_first_token": round(perf_counter() - start, 1)}


def _layer(build, batch: int, capacity: int, width: int) -> dict:
    """What two more layers add to a pass of the target, halved."""

    def kernels(width: int) -> float:
        few, more = (_inspect(build(n).target_pass(batch, capacity, width)) for n in (2, 4))
        return (more["kernels"] - few["kernels"]) / 2

    return {"kernels_for_a_token": kernels(1), "kernels_for_a_block": kernels(width)}


def _text(found: dict) -> str:
    name, devices, batch = (found.pop(key) for key in ("program", "devices", "batch"))
    lines = [f"{name} on {devices} H100" + (f", batch {batch}" if batch else "")]
    for key, value in found.items():
        if isinstance(value, dict):
            value = ", ".join(f"{count} {kind}" for kind, count in value.items()) or "none"
        shown = f"{value / 1e6:,.1f} MB" if "bytes" in key else value
        lines.append(f"  {key.replace('_', ' '):22}{shown}")
    return "\n".join(lines)


if __name__ == "__main__":
    run(main)
