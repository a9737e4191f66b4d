"""Two real processes on loopback, with two simulated devices each."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import pytest

import specjax
from specjax.text.chat import as_chat
from tests.support.training import PROMPTS

pytestmark = pytest.mark.real

MESH = "--mesh", "data=2,model=2"
OWN_PROMPTS = """
import json, pathlib, sys, jax, specjax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
target = specjax.load(sys.argv[3], mesh="model=4")
prompts = ["Both", *["Own", "More"][: 1 + jax.process_index()], f"Host {jax.process_index()}"]
errors = []
try:
    specjax.generate_batch(target, ["Fine", "" if jax.process_index() else "Fine"])
except specjax.PromptError as error:
    errors.append(str(error))
if jax.process_index():
    specjax.grammar.limits.SECONDS = -1  # as if this host were slower
try:
    specjax.generate(target, "Both", regex="[a-z]+")
except specjax.OptionError as error:
    errors.append(str(error))
tokens = [out.tokens for out in specjax.generate_batch(target, prompts, max_new_tokens=9)]
pathlib.Path(sys.argv[4], f"{sys.argv[2]}.json").write_text(json.dumps([tokens, errors]))
"""


@pytest.fixture
def hosts(tmp_path):
    """Starts both. Each has a cache of its own, as on separate machines."""

    def start(arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        return [launch(arguments(address, index), index) for index in range(2)]

    def launch(arguments, index):
        own = {"JAX_NUM_CPU_DEVICES": "2", "XDG_CACHE_HOME": str(tmp_path / f"cache{index}")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, arguments)]
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | own, **pipes))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def command(*flags):
    joining = "--num-hosts", 2, "--coordinator"
    return lambda address, i: ["-m", "specjax", *flags, *joining, address, "--host-index", i]


def finish(processes):
    outputs = [process.communicate(timeout=400) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], [err for _, err in outputs]
    return [out for out, _ in outputs]


def test_they_decode_a_file_with_the_first_ones_calibration(hosts, folders, tiny, tmp_path):
    (tmp_path / "asked.txt").write_text("\n".join(PROMPTS[:5]))
    flags = "--target", folders["llama"], "--draft", folders["near"], *MESH, "--batch-size", 2
    flags += "--prompts", tmp_path / "asked.txt", "--out", tmp_path / "out.jsonl"
    first, second = finish(hosts(command("generate", *flags, "--max-new-tokens", 20, "--json")))
    assert (json.loads(first)["written"], second) == (5, "")
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    chats = list(map(as_chat, PROMPTS[:5]))
    expected = specjax.generate_batch(tiny("llama", "jax"), chats, max_new_tokens=20)
    assert [record["tokens"] for record in records] == [out.tokens for out in expected]
    assert [path.parts[-4] for path in tmp_path.glob("*/specjax/calibration/*")] == ["cache0"]


def test_each_gets_its_own_prompts_and_any_ones_error(hosts, folders, tiny, tmp_path):
    finish(hosts(lambda address, i: ["-c", OWN_PROMPTS, address, i, folders["llama"], tmp_path]))
    asked = ["Both", "Own", "Host 0"], ["Both", "Own", "More", "Host 1"]
    for index, prompts in enumerate(asked):
        tokens, (empty, late) = json.loads((tmp_path / f"{index}.json").read_text())
        alone = specjax.generate_batch(tiny("llama", "jax"), prompts, max_new_tokens=9)
        assert tokens == [out.tokens for out in alone]
        assert "is empty" in empty
        assert "seconds to compile" in late
        assert all("host 1" in error for error in (empty, late))


def test_they_train_a_new_block_drafter_for_a_split_target(hosts, folders, tmp_path):
    """Only the first host exports, so it must not need the other's rows of the output head."""
    (tmp_path / "asked.txt").write_text("\n".join(PROMPTS))
    sizes = "--held-out 2 --shard-size 4 --max-new-tokens 8 --sequence-length 128 --epochs 99"
    flags = "--target", folders["llama"], "--head-type", "dspark", "--vocab", 99, "--unroll", 2
    flags += "--prompts", tmp_path / "asked.txt", *sizes.split(), "--mesh", "model=4"
    finish(hosts(command("distill", *flags, "--steps", 2, "--out", tmp_path / "out")))
    assert len(specjax.load(tmp_path / "out").tokens) == 99


def test_they_train_and_resume_after_one_is_killed(hosts, folders, tmp_path):
    (tmp_path / "asked.txt").write_text("\n".join(PROMPTS))
    out, sizes = tmp_path / "out", "--held-out 4 --shard-size 8 --max-new-tokens 16 --epochs 99"
    flags = "--target", folders["llama"], "--draft", folders["far"], "--out", out, *MESH
    flags += "--prompts", tmp_path / "asked.txt", *sizes.split(), "--sequence-length", 128
    run = command("distill", *flags, "--steps", 90, "--batch-size", 4, "--learning-rate", 2e-3)
    first, second = hosts(run)
    while not any(path.name.isdecimal() for path in out.glob("training/checkpoints/*")):
        assert first.poll() is None, first.communicate()[1]
        time.sleep(0.02)
    second.kill()
    first.communicate(timeout=200)
    assert first.returncode

    resumed = hosts(run)
    assert "Resuming from step" in resumed[0].communicate(timeout=400)[1]
    assert [process.wait(60) for process in resumed] == [0, 0]
    metrics = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    assert [record["step"] for record in metrics if "loss" in record] == list(range(1, 91))
    result = json.loads((out / "run.json").read_text())["result"]
    assert result["held_out_alpha"] > result["held_out_alpha_start"] + 0.03
