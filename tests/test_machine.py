"""Limits on memory, and what is said when they are met."""

import errno
import os

import jax
import psutil
import pytest

import specjax
from specjax import ModelError, machine
from specjax.generation import batch, timing
from specjax.models import as_target, loading
from specjax.testing.table import toy_model

MB = 2**20
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's limits")


def free():
    return machine.free_memory(jax.devices("cpu")[0])


@on_linux
@pytest.mark.parametrize(("name", "counter"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_caches_past_a_ulimit_are_refused(monkeypatch, name, counter):
    limit = getattr(psutil.Process().memory_info(), counter) + 500 * MB

    def rlimit(process, kind):
        return (limit if kind == getattr(psutil, name) else psutil.RLIM_INFINITY,) * 2

    monkeypatch.setattr(psutil.Process, "rlimit", rlimit)
    assert 400 * MB < free() < 600 * MB
    with pytest.raises(ModelError, match=r"caches of 1 x 67108864 tokens.*Lower max_new_tokens"):
        specjax.generate(toy_model(0, context_length=2**26), [1], max_new_tokens=10**30)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_control_groups_limit_counts_at_any_level(monkeypatch, tmp_path, line, file):
    limit = psutil.Process().memory_info().rss + 200 * MB
    for name, text in ("self/cgroup", line), (file, limit):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert 100 * MB < free() < 300 * MB


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."),
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
    ],
    ids=repr,
)
def test_an_allocation_that_fails_is_one_of_our_errors(monkeypatch, folders, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(batch.DeviceBatch, "__init__", fail)
    monkeypatch.setattr(loading.ops, "prepare", fail)
    with pytest.raises(ModelError, match="Not enough memory for decoding"):
        specjax.generate(toy_model(0), [1])
    with pytest.raises(ModelError, match=r"Not enough memory for .*llama"):
        specjax.load(folders["llama"])


def test_another_failure_is_not_blamed_on_memory():
    with pytest.raises(ValueError, match="its own"), machine.allocating("this", "Lower it."):
        raise ValueError("its own")


def test_a_stream_that_is_left_open_at_exit_closes_quietly(monkeypatch):
    def pieces():
        with machine.allocating("decoding", ""):
            yield

    next(stream := pieces())
    with monkeypatch.context() as patch:
        patch.setattr(machine, "jax", None)  # as Python leaves a module's names when it exits
        stream.close()
    assert list(stream) == []


def test_absurd_sizes_are_refused_before_anything_is_allocated(monkeypatch):
    model, options = toy_model(0, context_length=2**30), specjax.Options(max_new_tokens=2**29)
    monkeypatch.setattr(machine, "free_memory", lambda device: 100 * MB)
    with pytest.raises(specjax.OptionError, match="batch_size must be at most"):
        specjax.auto(model, "lookup", batch_size=10**30)
    with pytest.raises(ModelError, match="timing a batch of 60000"):
        timing.measure(as_target(model), specjax.draft.Lookup(), 60_000, 1)
    with pytest.raises(ModelError, match="Lower capacity"):
        specjax.init(jax.random.key(0), model, None, [[1]], [1], options)
    with pytest.raises(specjax.OptionError, match="num_draft"):
        specjax.generate(model, [1], draft="lookup", num_draft=10**9)
