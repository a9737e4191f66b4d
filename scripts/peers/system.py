"""The machine's own limits and times."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from specjax import SpecjaxError
from specjax.machine import usable_cores


def bandwidth(size: int = 2**30) -> float:
    """Bytes a second that all cores can read: the best of a reduction and a BLAS product."""
    matrix, vector = np.ones((size // 2**14, 2**12), np.float32), np.ones(2**12, np.float32)
    parts, seconds = np.array_split(matrix.view(np.uint32), usable_cores()), []
    with ThreadPoolExecutor(len(parts)) as pool:
        for read in [lambda: list(pool.map(np.max, parts))] * 5 + [lambda: matrix @ vector] * 5:
            start = perf_counter()
            read()
            seconds.append(perf_counter() - start)
    return matrix.nbytes / min(seconds)


def second_start(command: list[str]) -> float:
    """Seconds that a command takes, once it has run before."""
    for _ in range(2):
        start = perf_counter()
        done = subprocess.run(command, capture_output=True, errors="replace")
        if done.returncode:
            raise SpecjaxError(f"A command to be timed failed: {done.stderr[-500:]}")
    return perf_counter() - start
