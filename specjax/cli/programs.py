"""Keeps what a command compiles, so that the next start need not."""

import contextlib
import hashlib

import jax

from specjax.files import cache_folder
from specjax.machine import processor

_LIMIT = 2**30


def keep_compiled() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    # Machines may share a home folder, and code for one processor can crash another.
    folder = cache_folder() / "compiled" / hashlib.sha256(processor().encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):  # then each start compiles
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _LIMIT)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
