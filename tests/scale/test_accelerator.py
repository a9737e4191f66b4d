"""`make accelerator`, on a CPU with the tiny pair."""

import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import typer

import specjax

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]


def test_it_passes_from_a_bare_checkout(tmp_path):
    for name in "specjax", "scripts":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "Makefile", tmp_path)
    # The libraries without specjax's install, for an interpreter that has none of its own. Those
    # for JSON Schema are left out too, as they are from many GPU images.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (libraries := tmp_path / "libraries").mkdir()
    for path in Path(jax.__file__).parents[1].iterdir():
        if not any(name in path.name for name in ("specjax", "jsonschema", "referencing")):
            (libraries / path.name).symlink_to(path)
    command = "make", "accelerator", "PYTHON=bare/bin/python", "FLAGS=--minutes 60"
    own = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(libraries)}}
    done = subprocess.run(command, capture_output=True, text=True, **own)
    assert done.returncode == 0, done.stdout + done.stderr
    parts = json.loads((tmp_path / "accelerator/checks.json").read_text())["parts"]
    assert parts["greedy in float32"]["figures"]["identical"] == "3 of 3"
    (pair,) = json.loads((tmp_path / "accelerator/benchmark/results.json").read_text())["pairs"]
    assert pair["skipped"] == []
    assert pair["training"]["tokens_per_second"] > 0
    assert [run["k"] for run in pair["block drafter"]["synthetic"]] == [7] * 3
    assert pair["tree"]["tree_seconds"] > 0
    assert pair["trace"]["kernels"] > 100
    for run in pair["decoding"][0]["synthetic"]:
        expected = specjax.theory.expected_tokens(run["acceptance"], 4)
        assert run["tokens_per_round"] == pytest.approx(expected, rel=0.1)
    assert (tmp_path / "accelerator/benchmark/results.png").exists()


def test_the_benchmark_writes_a_profiler_trace(tmp_path):
    flags = "--k", "2", "--batch", "2", "--minutes", "0", "--trace"
    command = sys.executable, ROOT / "scripts/accelerator_benchmark.py", *flags
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (pair,) = json.loads((tmp_path / "benchmark/results.json").read_text())["pairs"]
    assert all("filters" in row for row in pair["decoding"][0]["stage_seconds"])
    assert any((tmp_path / "benchmark/trace").rglob("*.pb"))


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return importlib.import_module("accelerator.checks")


def test_a_crash_or_a_hang_loses_nothing_else(scripts, monkeypatch, tmp_path):
    def run(command, stdout=None, **options):
        if command[-1] == "attention":
            raise subprocess.TimeoutExpired(command, 1)
        if "--check" in command:
            print("Aborted" if command[-1] == "train step" else '{"figure": 1}', file=stdout)
        return subprocess.CompletedProcess(command, -6 * (command[-1] == "train step"), "cpu")

    main = runpy.run_path(str(ROOT / "scripts/accelerator_check.py"))["main"]
    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(typer.Exit):
        main(tmp_path / "out")
    parts = json.loads((tmp_path / "out/checks.json").read_text())["parts"]
    expected = dict.fromkeys([*scripts.CHECKS, "benchmark"], "passed")
    expected |= {"attention": "timed out", "train step": "failed"}
    assert {name: part["outcome"] for name, part in parts.items()} == expected
    assert "Aborted" in parts["train step"]["error"]


def test_the_greedy_check_fails_on_a_verifier_that_keeps_every_draft(scripts, monkeypatch):
    credulous = specjax.verify.Rule(lambda key, tokens, q, p: (len(tokens), p[-1].argmax()), True)
    monkeypatch.setitem(specjax.verify.rules._EXACT, "block", credulous)
    with pytest.raises(AssertionError, match="below the best logit"):
        scripts.greedy("bfloat16", 2)
