"""Keeps what a command compiles, so that the next start need not."""

import contextlib
import hashlib
import time
from pathlib import Path

import jax

from specjax.errors import StorageError
from specjax.files import cache_folder
from specjax.machine import processor

_MAX_BYTES, _MIN_COMPILE_SECONDS = 2**30, 0.1
"""The cache is bounded so as not to fill a disk. A program that compiles faster is not kept."""
_WRITE_SECONDS = 10
"""A program that is newer than this may still be being written by another run."""


def keep_compiled() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    with contextlib.suppress(OSError, StorageError):  # then each start compiles
        jax.config.update("jax_compilation_cache_dir", str(_folder()))
        jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)


def _folder() -> Path:
    # Machines may share a home folder, and code for one processor can crash another.
    folder = cache_folder() / "compiled" / hashlib.sha256(processor().encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".lockfile").touch()  # raises if JAX could not write here
    # JAX writes a program and then its access time. A program without one blocks all later writes.
    for program in folder.glob("*-cache"):
        timed = program.with_name(program.name.removesuffix("cache") + "atime").exists()
        if not timed and time.time() - program.stat().st_mtime > _WRITE_SECONDS:
            program.unlink(missing_ok=True)
    return folder
