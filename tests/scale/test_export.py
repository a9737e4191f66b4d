"""What can be shown of the accelerator path without one."""

import importlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import specjax
from specjax import Options, verify
from specjax.decode import pace
from specjax.decode.loop import advance
from specjax.distill import step
from specjax.distill.data.packing import deal
from specjax.mesh import make_mesh
from specjax.models.loading import Storage
from specjax.models.model import Shortlist
from tests.distill import test_head
from tests.distill.test_step import setup
from tests.support.costs import costs
from tests.support.rollout import repeated, with_context

ROOT = Path(__file__).parents[2]
VERIFIERS = "block", "rejection", "coupled", "top-k:3", "lenience:0.5", "gap:0.6", "typical:0.09"
DRAFTERS = "none", "model", "lookup", "both", "trimmed", "head", "auto"
platforms = pytest.mark.parametrize("platform", ["cuda", "tpu"])


def exported(platform, function, *arguments):
    text = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
    calls = set(re.findall(r"custom_call @([\w.]+)", text))
    assert not [call for call in calls if re.search("callback|specjax|lapack|cpu", call)]
    assert not re.search(r"stablehlo\.(infeed|outfeed|send|recv)", text)
    return text


def rounds(platform, target, draft, verifier="block", auto=False, capacity=600):
    """Many rounds, as `generate` dispatches them."""
    options, drafter = Options().for_rows(2), specjax.draft.drafter(draft, target)

    def start(*models):
        state = specjax.init(
            jax.random.key(0), *models, *repeated([1], 2), options, capacity=capacity
        )
        given = jax.tree.map(lambda x: np.stack([x, x]), costs(1, 1, k=4))
        return state._replace(pace=pace.start(given) if auto else None)

    with pytest.MonkeyPatch.context() as patch:  # which decides the cache's precision
        patch.setattr(jax, "default_backend", lambda: platform)
        state = jax.eval_shape(start, target, drafter)
    arguments = target, drafter, verify.verifier(verifier), options, state, np.int32(16)
    assert {x.dtype.name for x in jax.tree.leaves(state.cache)} == {target.dtype}
    return exported(platform, jax.jit(advance), *arguments)


def cases():
    for draft, name in itertools.product(DRAFTERS, VERIFIERS):
        if draft != "auto" or ":" not in name:
            quick = (draft, name) == ("both", "block")
            yield pytest.param(draft, name, marks=[] if quick else pytest.mark.real)


@platforms
@pytest.mark.parametrize(("draft", "verifier"), list(cases()))
def test_the_round_exports(tiny, platform, draft, verifier):
    target, small = tiny("gemma", "jax", dtype="bfloat16"), tiny("gpt2", "jax", quantize="int8")
    trimmed = replace(small, shortlist=Shortlist(np.arange(9), np.ones((9, 32), np.float32)))
    choices = {"none": None, "model": small, "lookup": "lookup", "trimmed": trimmed}
    choices["head"] = tiny("head", "jax", dtype="bfloat16")
    choice = choices.get(draft, [small, "lookup"])
    text = rounds(platform, with_context(target, 600), choice, verifier, auto=draft == "auto")
    assert re.search(r"dot_general.*xbf16>, tensor<[\dx]+xbf16>\) -> tensor<[\dx]+xf32>", text)
    assert not re.search(r"convert .*\(tensor<(96|128|32|259)x(32|128)xi8>\)", text), "widened"
    caches = re.findall(r"(?s)stablehlo.scatter\"(.*?)\) -> tensor<([\dx]+)", text)
    writes = [options for options, shape in caches if shape.startswith("2x2x600x")]
    assert bool(writes) == (platform == "cuda")
    assert all("unique_indices = true" in options for options in writes)


def test_the_check_sees_a_cpu_kernel(tiny, isa):
    with pytest.raises((AssertionError, ValueError), match="specjax_"):
        rounds("cuda", tiny("llama", isa), None)


@platforms
@pytest.mark.parametrize("mesh", [None, pytest.param("data=2,model=4", marks=pytest.mark.real)])
def test_the_train_step_exports(tiny, platform, mesh):
    objective, student, batch, _ = setup(tiny, dtype="bfloat16", remat=True, mesh=make_mesh(mesh))
    batches = deal(objective.mesh, jax.tree.map(lambda x: np.stack([x, x]), batch))
    state = step.start.eval_shape(student, objective.mesh)
    assert "xbf16>" in exported(platform, step.train_step, objective, state, batches, 1e-3)


@pytest.mark.real
@platforms
def test_a_heads_train_step_exports(tiny, platform):
    how = {"dtype": "bfloat16", "remat": True, "mesh": make_mesh("data=2,model=4")}
    objective, student, batch, _ = test_head.setup(tiny("llama"), tiny("head"), **how)
    batches = deal(objective.mesh, jax.tree.map(lambda x: x[None], batch))
    state = step.start.eval_shape(student, objective.mesh)
    assert "xbf16>" in exported(platform, step.train_step, objective, state, batches, 1e-3)


@pytest.fixture
def make(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("accelerator.shapes").random_model


@pytest.mark.real
def test_the_fused_kernel_lowers_for_a_tpu(make):
    storage = Storage.choose("bfloat16", None, "jax", attention="pallas")
    model = jax.eval_shape(lambda: make("Qwen3-0.6B", storage))
    chip = jax.sharding.AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        assert "tpu_custom_call" in rounds("tpu", model, model)


@pytest.mark.real
@platforms
def test_a_70b_round_exports_on_a_mesh_of_8(make, platform):
    heavy = Storage.choose("bfloat16", None, "jax", "model=8")
    light = Storage.choose("bfloat16", "int8", "jax", "model=8", replicate=True)
    target, draft = jax.eval_shape(
        lambda: (make("Llama-3.1-70B", heavy), make("Llama-3.2-1B", light))
    )
    assert sum(x.size for x in jax.tree.leaves(target)) == pytest.approx(70.55e9, rel=0.001)
    text = rounds(platform, target, draft, capacity=8192)
    assert re.findall(r"all_gather.*-> tensor<(.*?)>", text) == ["2x5x128256xf32"]


@pytest.mark.real
def test_the_benchmark_runs_from_a_bare_checkout(tmp_path):
    for name in "specjax", "scripts":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    # The libraries without specjax's install: -S reads no .pth file.
    (libraries := tmp_path / "libraries").mkdir()
    for path in Path(jax.__file__).parents[1].iterdir():
        if "specjax" not in path.name:
            (libraries / path.name).symlink_to(path)
    command = sys.executable, "-S", "scripts/accelerator_benchmark.py", "--k", "2", "--trace"
    own = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(libraries)}}
    done = subprocess.run([*command, "--batch", "2"], capture_output=True, text=True, **own)
    assert done.returncode == 0, done.stderr
    (pair,) = json.loads((tmp_path / "benchmark/results.json").read_text())["pairs"]
    assert pair["skipped"] == []
    assert pair["training"]["tokens_per_second"] > 0
    for run in pair["decoding"][0]["synthetic"]:
        expected = specjax.theory.expected_tokens(run["acceptance"], 2)
        assert run["tokens_per_round"] == pytest.approx(expected, rel=0.1)
    assert (tmp_path / "benchmark/results.png").exists()
    assert any((tmp_path / "benchmark/trace").rglob("*.pb"))
