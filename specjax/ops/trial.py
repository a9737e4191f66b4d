"""Tries an accelerator's kernel on the user's hardware, before it is trusted."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

from specjax.machine import CUBLAS_UNTUNED, Device

R = TypeVar("R")


def quick_jit(function: Callable[..., R], device: Device) -> Callable[..., R]:
    """For a program that runs once. A GPU would compile and time many kernels for a product."""
    return jax.jit(function, compiler_options=CUBLAS_UNTUNED if device.platform == "gpu" else None)


def failure_of(largest_error: Callable[[], float], tolerance: float) -> str | None:
    """Why a kernel cannot run, or is further than the tolerance from its definition."""
    try:
        with ThreadPoolExecutor(1) as aside:  # out of any `jax.jit` that is tracing `load`
            error = aside.submit(largest_error).result()
    except Exception as failure:  # a missing library, a refused graph and a moved module all differ
        return f"{type(failure).__name__}: " + str(failure).strip().partition("\n")[0][:200]
    return None if error <= tolerance else f"its results are off by {error:.2g}"
