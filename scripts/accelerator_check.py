"""`make accelerator`: checks that this device is right, and then measures how fast it is.

It needs no network, no install and no native build. Each part is a process of its own and writes
its result as it ends, so a crash or a hang loses nothing else.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from time import perf_counter
from typing import Annotated

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the checks share the device

import jax
import typer
from accelerator.checks import CHECKS

from specjax.cli import run
from specjax.cli.output import note, unused
from specjax.files import write_json
from specjax.machine import usable_cores

FORMAT_VERSION = 1

_CHECKS_SHARE = 0.5
"""The checks get this much of the time, so that a hang among them leaves the benchmark some."""
_MARGIN_SECONDS = 30
"""The benchmark plans to end this long before it would be stopped."""


def main(
    out: Annotated[Path | None, typer.Option(help="A new folder. By default accelerator/.")] = None,
    minutes: Annotated[float, typer.Option(min=0, help="Whatever runs longer is stopped.")] = 8.5,
    check: Annotated[str | None, typer.Option(help="Run only this check, in this process.")] = None,
) -> None:
    """Exits with status 1 if any check or the benchmark fails."""
    if check is not None:
        if check not in CHECKS:
            raise typer.BadParameter(f"--check is one of: {', '.join(CHECKS)}.")
        print(json.dumps(CHECKS[check]()))
        return
    started, out, platform = perf_counter(), unused(out, "accelerator"), _platform()
    document = {
        "version": FORMAT_VERSION,
        "jax": jax.__version__,
        "platform": platform,
        "parts": {},
    }
    write_json(out / "checks.json", document)

    def record(name: str, result: dict) -> None:
        document["parts"][name] = result
        write_json(out / "checks.json", document)
        detail = result.get("figures") or result.get("error") or ""
        print(f"{result['outcome']:9} {name} ({result['seconds']} s) {detail}", flush=True)

    # Only one process can hold a TPU.
    with ThreadPoolExecutor(1 if platform == "tpu" else usable_cores()) as pool:
        deadline = started + 60 * minutes * _CHECKS_SHARE
        names = {pool.submit(_check, name, out, deadline): name for name in CHECKS}
        for finished in as_completed(names):
            record(names[finished], finished.result())
    record("benchmark", _benchmark(platform, out, started + 60 * minutes))
    note(f"The results are in {out}.")
    if any(part["outcome"] != "passed" for part in document["parts"].values()):
        raise typer.Exit(1)


def _platform() -> str:
    """Asked of another process, so that this one never holds the device."""
    code = "import jax; print(jax.devices()[0].platform)"
    found = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    if found.returncode:
        raise typer.Exit(1)
    return found.stdout.split()[-1]


def _check(name: str, out: Path, deadline: float) -> dict:
    path = out / f"{name.replace(' ', '-')}.log"
    with path.open("w") as log:
        # Timings taken while the checks share the device must not become the user's calibration.
        env = os.environ | {"XDG_CACHE_HOME": str(out.resolve() / "cache")}
        # A GPU would spend most of the checks' time on timing kernels for their tiny products.
        env["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + env.get("XLA_FLAGS", "")
        result = _run([__file__, "--check", name], deadline, stdout=log, stderr=log, env=env)
    lines = path.read_text(errors="replace").strip().splitlines()
    if result["outcome"] == "passed":
        return result | {"figures": json.loads([line for line in lines if line[:1] == "{"][-1])}
    return result | {"error": f"{' '.join(lines[-2:])[-300:]} See {path}."}


def _benchmark(platform: str, out: Path, deadline: float) -> dict:
    minutes = max(0, deadline - perf_counter() - _MARGIN_SECONDS) / 60
    flags = f"--pair {'tiny' if platform == 'cpu' else 'llama'} --batch 1 --batch 8 --k 4"
    command = [str(Path(__file__).with_name("accelerator_benchmark.py")), *flags.split()]
    return _run([*command, "--minutes", str(minutes), "--out", str(out / "benchmark")], deadline)


def _run(arguments: list[str], deadline: float, **how) -> dict:
    start = perf_counter()
    try:
        done = subprocess.run([sys.executable, *arguments], timeout=deadline - start, **how)
        outcome = "failed" if done.returncode else "passed"
    except subprocess.TimeoutExpired:
        outcome = "timed out"
    return {"outcome": outcome, "seconds": round(perf_counter() - start)}


if __name__ == "__main__":
    run(main)
