"""What one device can do at best, and what this process has used of it."""

import resource
import sys
from time import perf_counter

import jax
import jax.numpy as jnp

_MAKERS = {
    "H100 80GB HBM3": (3.35e12, 989e12),
    "H200": (4.8e12, 989e12),
    "A100-SXM4-80GB": (2.039e12, 312e12),
    "TPU v4": (1.2e12, 275e12),
    "TPU v5 lite": (0.819e12, 197e12),
    "TPU v6 lite": (1.64e12, 918e12),
}
"""Bytes and dense bfloat16 operations a second, by the end of a device's name."""


def limits() -> dict:
    """The maker's figures if they are known, and otherwise those of a large sum and product."""
    device = jax.local_devices()[0]
    for name, (bandwidth, flops) in _MAKERS.items():
        if device.device_kind.endswith(name):
            return {"bytes_per_second": bandwidth, "flops": flops, "source": "the maker's"}
    side, dtype = (1024, jnp.float32) if device.platform == "cpu" else (8192, jnp.bfloat16)
    vector, matrix = jnp.ones(2**15 * side + 2**26, jnp.float32), jnp.ones((side, side), dtype)
    return {
        "bytes_per_second": vector.nbytes / fastest(jax.jit(jnp.sum), vector),
        "flops": 2 * side**3 / fastest(jax.jit(jnp.matmul), matrix, matrix),
        "source": "measured",
    }


def fastest(call, *arguments, turns: int = 4) -> float:
    seconds = []
    for _ in range(turns):
        start = perf_counter()
        jax.block_until_ready(call(*arguments))
        seconds.append(perf_counter() - start)
    return min(seconds)


def peak_bytes() -> int:
    """So far. On a CPU it is the whole process's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return stats.get("peak_bytes_in_use", resident * (1 if sys.platform == "darwin" else 1024))
