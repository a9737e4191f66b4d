import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import specjax
from specjax.distill import loop
from specjax.distill.checkpoints import Checkpoints
from specjax.distill.folder import open_folder
from specjax.hosts import Hosts
from tests.support.training import train, weights

MOMENTS = [
    ("os.rename", r"\.000001\.safetensors.*partial"),  # writing data
    ("os.rename", r"checkpoints/16\.orbax-checkpoint-tmp[^/]*$"),  # the end of the first save
    ("os.rename", r"checkpoints/32\.orbax-checkpoint-tmp[^/]*/"),  # the middle of the second
    ("os.rmdir", r"^(state|progress)$|checkpoints/16"),  # removing the first
]


@pytest.fixture(scope="module")
def unbroken(folders, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train(folders["llama"], folders["far"], out, data="mix")
    return out


def resume(folders, out, **changes):
    return train(folders["llama"], folders["far"], out, data="mix", **changes)


def assert_same(one, other):
    assert weights(one) == weights(other)
    states = [
        ocp.StandardCheckpointer().restore(out / "training/checkpoints/32/state")
        for out in (one, other)
    ]
    assert jax.tree.all(jax.tree.map(np.array_equal, *states))
    assert len({len((out / "metrics.jsonl").read_text().splitlines()) for out in (one, other)}) == 1


def latest(out):
    return Checkpoints(out / "training/checkpoints").latest()


def at_step(monkeypatch, number, action):
    """Passes the state that a step makes through `action`."""
    real, calls = loop.train_step, iter(range(1, 1000))

    def train_step(*arguments):
        state, *rest = real(*arguments)
        return action(state) or state if next(calls) == number else state, *rest

    monkeypatch.setattr(loop, "train_step", train_step)


@pytest.mark.real
def test_killed_again_and_again_it_reaches_the_same_weights(folders, unbroken, tmp_path):
    out, cache = tmp_path / "run", tmp_path / "cache"
    program = sys.executable, "-m", "tests.support.training", folders["llama"], folders["far"]
    compiled = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
    environment = os.environ | compiled | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment["JAX_NUM_CPU_DEVICES"] = str(jax.device_count())  # it sets XLA's order of summing
    for moment in MOMENTS:
        run = subprocess.run(
            [*program, out, cache, *moment], cwd=Path(__file__).parents[2], env=environment
        )
        assert run.returncode == -signal.SIGKILL, moment
    resume(folders, out, cache=cache)
    assert_same(out, unbroken)


def test_ctrl_c_saves(folders, unbroken, tmp_path, monkeypatch):
    at_step(monkeypatch, 5, lambda state: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        resume(folders, tmp_path)
    assert latest(tmp_path) == 5
    resume(folders, tmp_path)
    assert_same(tmp_path, unbroken)


@pytest.mark.parametrize("number", [20, 32])
def test_a_nan_leaves_the_last_checkpoint(folders, unbroken, tmp_path, monkeypatch, number):
    at_step(
        monkeypatch,
        number,
        lambda state: jax.tree.map(lambda x: (x * np.nan).astype(x.dtype), state),
    )
    with pytest.raises(specjax.NumericalError, match="checkpoint of step 16 is whole"):
        resume(folders, tmp_path)
    monkeypatch.undo()
    resume(folders, tmp_path)
    assert_same(tmp_path, unbroken)


@pytest.mark.parametrize("place", ["metrics.jsonl", "checkpoints"])
def test_a_write_that_fails_leaves_the_last_checkpoint(
    folders, unbroken, tmp_path, monkeypatch, place
):
    """A limit on the size of files fails a write as a full disk does. Orbax groups arrays into
    files by their timing, so only a limit below the size of one array is sure to stop it."""
    message = f"Cannot write.*{place}: {os.strerror(errno.EFBIG)}"
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = Checkpoints.save

    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))

    def limited_save(self, state, progress):
        if progress.step == 32:
            limit(20_000)
        save(self, state, progress)

    if place == "checkpoints":
        monkeypatch.setattr(Checkpoints, "save", limited_save)
    else:
        at_step(monkeypatch, 32, lambda _: limit(2_000))
    try:
        with pytest.raises(specjax.StorageError, match=message):
            resume(folders, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    monkeypatch.undo()
    assert latest(tmp_path) == 16
    resume(folders, tmp_path)
    assert_same(tmp_path, unbroken)


def test_only_a_save_removes_an_unfinished_checkpoint(folders, unbroken, tmp_path):
    """A sweep that a read began could still be running when the next save writes its folder."""
    out = shutil.copytree(unbroken, tmp_path / "run")
    (unfinished := out / "training/checkpoints/48.orbax-checkpoint-tmp").mkdir()
    assert latest(out) == 32
    time.sleep(0.5)
    assert unfinished.exists()
    resume(folders, out, steps=33)
    assert [path.name for path in unfinished.parent.iterdir()] == ["33"]


def test_two_runs_cannot_share_a_folder(folders, tmp_path):
    with (
        open_folder(tmp_path, 0.0, Hosts()),
        pytest.raises(specjax.StorageError, match="Another run"),
    ):
        resume(folders, tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", '{"version": 2}', "format version 2"),
        ("run.json", '{"version": 1, "seconds": "long"}', "damaged"),
        ("training/checkpoints/32/progress/metadata", "{", "damaged"),
        ("model.safetensors", "", "damaged"),
    ],
)
def test_a_damaged_run(folders, unbroken, tmp_path, name, text, message):
    (shutil.copytree(unbroken, tmp_path / "run") / name).write_text(text)
    with pytest.raises(specjax.StorageError, match=message):
        resume(folders, tmp_path / "run", steps=33)
