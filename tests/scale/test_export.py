"""What can be shown of the accelerator path without one."""

import importlib
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import specjax
from specjax import Options, verify
from specjax.decode.loop import advance
from specjax.distill import step
from specjax.generation.timing import policy_class
from specjax.mesh import make_mesh
from specjax.models.loading import Storage
from specjax.models.model import Shortlist
from tests.distill import test_block, test_head
from tests.distill.test_step import setup
from tests.support.costs import costs
from tests.support.rollout import repeated, with_context

ROOT = Path(__file__).parents[2]
VERIFIERS = "block", "rejection", "coupled", "top-k:3", "lenience:0.5", "gap:0.6", "typical:0.09"
DRAFTERS = "none", "model", "lookup", "both", "trimmed", "head", "dspark", "auto"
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
    kind = {"cuda": "gpu"}.get(platform, platform)

    def is_model(part):
        return hasattr(part, "weights")

    def placed(part):
        return (
            replace(part, placement=replace(part.placement, platform=kind))
            if is_model(part)
            else part
        )

    def start(*models):
        policy = policy_class(models[0]).start(costs(1, 1, k=4))
        given = {"capacity": capacity, "policy": policy if auto else None}
        return specjax.init(jax.random.key(0), *models, *repeated([1], 2), options, **given)

    with mock.patch("specjax.placement.device_of", lambda arrays: None):
        target, drafter = jax.tree.map(placed, (target, drafter), is_leaf=is_model)
        return _rounds(
            platform, target, drafter, verifier, options, jax.eval_shape(start, target, drafter)
        )


def _rounds(platform, target, drafter, verifier, options, state):
    arguments = target, drafter, verify.verifier(verifier), options, state, np.int32(16)
    assert {x.dtype.name for x in jax.tree.leaves(state.cache) if x.ndim > 3} == {target.dtype}
    return exported(platform, jax.jit(advance), *arguments)


def cases():
    """A drafter and a verifier meet only through arrays, so not every pair is needed."""
    pairs = [(draft, "block") for draft in DRAFTERS] + [("model", name) for name in VERIFIERS[1:]]
    for pair in pairs:
        yield pytest.param(*pair, marks=[] if pair == ("both", "block") else pytest.mark.real)


@platforms
@pytest.mark.parametrize(("draft", "verifier"), list(cases()))
@pytest.mark.usefixtures("all_widths")
def test_the_round_exports(tiny, platform, draft, verifier):
    target, small = tiny("gemma", "jax", dtype="bfloat16"), tiny("gpt2", "jax", quantize="int8")
    trimmed = replace(small, shortlist=Shortlist(np.arange(9), np.ones((9, 32), np.float32)))
    choices = {"none": None, "model": small, "lookup": "lookup", "trimmed": trimmed}
    choices |= {name: tiny(name, "jax", dtype="bfloat16") for name in ("head", "dspark")}
    choice = choices.get(draft, [small, "lookup"])
    text = rounds(platform, with_context(target, 600), choice, verifier, auto=draft == "auto")
    assert re.search(r"dot_general.*xbf16>, tensor<[\dx]+xbf16>\) -> tensor<[\dx]+xf32>", text)
    widened = re.search(r"convert .*\(tensor<(96|128|32|259)x(32|128)xi8>\)", text)
    assert platform == "cuda" or not widened  # test_compiled.py shows that a GPU fuses it
    caches = re.findall(r"(?s)stablehlo.scatter\"(.*?)\) -> tensor<([\dx]+)", text)
    writes = [options for options, shape in caches if shape.startswith(("2x2x600x", "2x2x512x"))]
    assert bool(writes) == (platform == "cuda")
    assert all("unique_indices = true" in options for options in writes)


def test_the_check_sees_a_cpu_kernel(tiny, isa):
    lookup = jax.jit(lambda model: model.module().embedding.take(np.zeros((1, 1), np.int32)))
    with pytest.raises((AssertionError, ValueError), match="specjax_"):
        exported("cuda", lookup, tiny("llama", isa))


@platforms
@pytest.mark.parametrize("mesh", [None, pytest.param("data=2,model=4", marks=pytest.mark.real)])
def test_the_train_step_exports(tiny, platform, mesh):
    objective, student, batch, _ = setup(tiny, dtype="bfloat16", remat=True, mesh=make_mesh(mesh))
    batches = step.put_batch(jax.tree.map(lambda x: np.stack([x, x]), batch), objective.placement)
    state = step.state_shapes(student, objective)
    assert "xbf16>" in exported(platform, step.train_step, objective, state, batches, 1e-3)


@pytest.mark.real
@platforms
@pytest.mark.parametrize(("name", "tests"), [("head", test_head), ("dspark", test_block)])
def test_a_heads_train_step_exports(tiny, platform, name, tests):
    how = {"dtype": "bfloat16", "remat": True, "mesh": make_mesh("data=2,model=4")}
    objective, student, batch, _ = tests.setup(tiny("llama", "jax"), tiny(name), **how)
    batches = step.put_batch(jax.tree.map(lambda x: x[None], batch), objective.placement)
    state = step.state_shapes(student, objective)
    assert "xbf16>" in exported(platform, step.train_step, objective, state, batches, 1e-3)


@pytest.mark.real
def test_a_heads_buffer_is_written_by_the_token_on_a_tpu(tiny):
    target = with_context(tiny("gemma", "jax", dtype="bfloat16"), 600)
    head = tiny("head", "jax", dtype="bfloat16")
    text = rounds("tpu", target, head)
    buffer = f"tensor<2x600x{head.config.width}xf32>"
    assert re.search(rf"\}}\) : \({buffer}.* -> {buffer}", text), "a scatter"
    assert not re.search(rf"(select|dot_general).*{buffer}$", text, re.MULTILINE)


@pytest.fixture
def make(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("accelerator.shapes").random_model


@pytest.mark.real
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Llama-3.2-1B"])
def test_the_fused_kernel_lowers_for_a_tpu(make, name):
    storage = Storage.choose("bfloat16", None, "jax", attention="pallas")
    model = jax.eval_shape(lambda: make(name, storage))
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
