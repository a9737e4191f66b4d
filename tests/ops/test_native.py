import os
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import specjax
from specjax import machine
from specjax.ops import native
from tests.support.rollout import logits_of

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")


@pytest.fixture
def without_kernels(monkeypatch):
    def missing():
        raise native.KernelsUnavailableError("the kernels were not built")

    monkeypatch.delenv("SPECJAX_BACKEND", raising=False)
    monkeypatch.setattr(native, "library", missing)
    native._automatic_backend.cache_clear()
    yield
    native._automatic_backend.cache_clear()


@on_cpu
def test_without_kernels_it_says_once_that_it_is_slower(without_kernels, folders):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [specjax.load(folders["llama"]) for _ in range(2)]
    assert [model.backend for model in models] == ["jax", "jax"]
    assert sum("slower" in str(warning.message) for warning in caught) == 1


def test_kernels_that_were_asked_for_are_not_replaced(without_kernels):
    with pytest.raises(specjax.OptionError, match="not built"):
        native.choose_backend("native")


def test_an_instruction_set_that_the_processor_lacks(isa):
    lacking = next(s for s in native.INSTRUCTION_SETS if s not in native.instruction_sets())
    with pytest.raises(specjax.OptionError, match=f"cannot run {lacking}.*{isa}"):
        native.choose_backend(lacking)


def test_a_bad_thread_count(monkeypatch):
    monkeypatch.setenv("SPECJAX_THREADS", "many")
    with pytest.raises(specjax.OptionError, match="SPECJAX_THREADS"):
        machine.usable_cores()


@pytest.mark.parametrize(("limit", "cores"), [("150000 100000", 2), ("max 100000", 3)])
def test_threads_keep_to_the_quota_and_the_affinity(monkeypatch, tmp_path, limit, cores):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.delenv("SPECJAX_THREADS", raising=False)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 5, 9}, raising=False)
    assert machine.usable_cores() == cores


_LOGITS = """
import sys, jax, numpy, specjax
model, at = specjax.load(sys.argv[1]), numpy.arange(70, dtype="int32")[None]
logits = jax.jit(lambda model: model(at, at, model.init_cache(1, 70))[0])(model)
sys.stdout.buffer.write(numpy.asarray(logits).tobytes())
"""


@on_cpu
def test_the_number_of_threads_changes_no_bit(folders, tiny):
    command = sys.executable, "-c", _LOGITS, folders["llama"]
    found = subprocess.check_output(command, env=os.environ | {"SPECJAX_THREADS": "13"})
    assert found == np.asarray(logits_of(tiny("llama"), np.arange(70))).tobytes()
