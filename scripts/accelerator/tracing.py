"""The kernels and the waits of a round, counted in a short profile of it."""

import tempfile
from collections import Counter
from pathlib import Path

import jax
import numpy as np

import specjax
from accelerator.decoding import Synthetic
from accelerator.stages import CAPACITY, CONTEXT
from specjax.generation.batch import DeviceBatch
from specjax.generation.request import Request

_FEW, _MANY = 2, 10
"""Two profiles of this many rounds. Their difference leaves out the return to Python."""


def measure(target, draft, batch: int, k: int) -> dict:
    """A wait is a copy from the device to the host. The loop over the rounds needs one."""
    options = specjax.Options(temperature=1.0, max_new_tokens=CAPACITY - CONTEXT, num_draft=k)
    rows, drafter = options.for_rows(batch), specjax.draft.drafter(draft, target)
    on_device = DeviceBatch(target, drafter, Synthetic(0.0), rows, CAPACITY)
    prompt = np.arange(CONTEXT, dtype=np.int32)
    for row in range(batch):
        on_device.fill(row, Request(prompt, options, np.zeros(2, np.uint32), ()))
    on_device.advance(rows, 1)
    few, many = (_profile(lambda n=n: on_device.advance(rows, n)) for n in (_FEW, _MANY))
    counts = {name: (many[name] - few[name]) / (_MANY - _FEW) for name in ("kernels", "waits")}
    return {"batch": batch, "k": k} | counts


def _profile(work) -> Counter:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            work()
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    device = next((plane for plane in profile.planes if plane.name.startswith("/device:")), None)
    if device is None:  # a CPU's operations are among the host's events
        events = (
            event for plane in profile.planes for line in plane.lines for event in line.events
        )
        return Counter(kernels=sum("hlo_op" in dict(event.stats) for event in events))
    lines = [line for line in device.lines if line.name.startswith("Stream")]
    lines = lines or [line for line in device.lines if line.name == "XLA Ops"]  # a TPU's
    names = (event.name for line in lines for event in line.events)
    return Counter("waits" if "MemcpyD2H" in name else "kernels" for name in names)
