"""The commands that wrote tests/samples. As a program, it writes a new set in the given folder."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import specjax
from specjax.cli import main
from specjax.distill import checkpoints
from specjax.files import read_json, write_json
from tests.support.checkpoints import write_llama
from tests.support.hub import pretending
from tests.support.provider import serving

TARGET = "samples/target"

_ASK = f"--target {TARGET} --prompts prompts.txt --max-new-tokens 4"
_TRAIN = f"distill {_ASK} --held-out 1 --shard-size 4 --sequence-length 48 --top-logprobs 4"
COMMANDS = {
    "job": f"generate {_ASK} --draft lookup --seed 0 --out job.jsonl",
    "draft": f"{_TRAIN} --draft {TARGET} --layers 1 --vocab 32 --out draft",
    "head": f"{_TRAIN} --head --unroll 2 --vocab 32 --out head",
    "block": f"{_TRAIN} --head-type dspark --unroll 2 --anchors 4 --vocab 32 --out block",
    "sweep": f"sweep {_ASK} --draft draft --over verifiers --verifier gap:2 --limit 1 --out sweep",
    "collected": "audit collected.jsonl --model m --prompts prompts.txt",
}


@contextlib.contextmanager
def inside(folder):
    """Names the target as if it were on the hub, so that no sample holds a path."""
    hub = pretending(lambda _: folder / "target")
    cache = mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache"))
    with hub, cache, contextlib.chdir(folder):
        yield


def run(name, *flags):
    try:
        main([*COMMANDS[name].split(), *flags])
    except SystemExit as stopped:
        assert stopped.code == 0


def new_learner():
    return specjax.distill.Learner(specjax.load(TARGET), TARGET, sequence_length=48, top_logprobs=4)


def trained_learner():
    learner = new_learner()
    learner.update(specjax.load(TARGET), ["Count."], [[1, 2, 3]])
    return learner


def write(folder):
    folder.mkdir()
    write_llama(folder / "target", width=8)
    (folder / "prompts.txt").write_text("".join(f"Count to {n}.\n" for n in range(5)))
    with inside(folder), serving() as server:
        run("job", "--tree", "3")
        run("draft", "--steps", "1")
        run("head", "--steps", "1")
        run("block", "--steps", "1")
        trained_learner().save("learner.safetensors")
        run("sweep")
        run("collected", "--endpoint", server.url)
    for kept in "distill", "calibration":
        shutil.move(folder / "cache/specjax" / kept, folder / "kept/specjax" / kept)
    shutil.rmtree(folder / "cache")
    (folder / "kept").rename(folder / "cache")
    for extra in *folder.rglob("*.png"), *folder.rglob("*.lock"):
        extra.unlink()
    forget_paths(folder)


def forget_paths(folder):
    """Orbax notes the folder's path in a mark. That is emptied, and its checksum follows."""
    for mark in folder.rglob("commit_success.txt"):
        mark.write_text("")
    for path in folder.rglob(checkpoints._CHECKSUMS):
        names = read_json(path)
        write_json(path, {name: checkpoints._checksum(path.parent / name) for name in names})


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
