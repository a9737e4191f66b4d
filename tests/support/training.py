"""Small runs of the trainer. As a program, one that kills itself at a chosen moment."""

import json
import os
import re
import signal
import sys

from safetensors.numpy import load_file

import specjax

PROMPTS = [f"What is {a} + {b}?" for a in range(8) for b in range(8)]
SMALL = {
    "prompts": PROMPTS,
    "steps": 32,
    "sequence_length": 160,
    "max_new_tokens": 24,
    "held_out": 8,
    "shard_size": 8,
    "batch_size": 1,
    "learning_rate": 2e-3,
    "quiet": True,
}
MIXED_RUN = {"data": "mix", "steps": 18, "epochs": 1}
"""It has three shards of the target's, and saves at steps 15 and 18."""


def train(target, draft, out, **changes):
    return specjax.distill.train(target, draft, out, **SMALL | changes)


def metrics(out):
    """The log, without its times."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "seconds"} for line in lines]


def weights(out):
    return {name: w.tobytes() for name, w in load_file(out / "model.safetensors").items()}


def die_at(event, pattern):
    def hook(name, arguments):
        if name == event and re.search(pattern, str(arguments[0])):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


if __name__ == "__main__":
    target, draft, out, cache, event, pattern = sys.argv[1:]
    die_at(event, pattern)
    train(target, draft, out, cache=cache, **MIXED_RUN)
