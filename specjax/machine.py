"""What this process may use of the machine."""

import contextlib
import ctypes
import errno
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh

from specjax.errors import ModelError, OptionError, SpecjaxError

Device = Any
"""A `jax.Device`, which JAX gives no type that a checker accepts."""

_CGROUP, _PROC = Path("/sys/fs/cgroup"), Path("/proc")
_MOST_THREADS = 1024
"""More than any machine has cores, so a larger setting is a mistake."""
_SCARCE_MAPPINGS = 2 / 3
"""The share of the limit at which mappings count as scarce. The rest holds any one new program."""


CUBLAS_UNTUNED: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
"""XLA's options for leaving a GPU's products to cuBLAS, and timing no kernels as it compiles."""


def default_device(mesh: Mesh | None = None) -> Device:
    """Where new arrays go: this host's first device of a mesh, or by `jax.default_device`."""
    if mesh is not None:
        return (mesh.local_devices or list(mesh.devices.flat))[0]
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def whole_setting(name: str, least: int, most: int) -> int | None:
    """The number in an environment variable, or None if it is not set."""
    if not (setting := os.environ.get(name)):
        return None
    if not setting.isdecimal() or not least <= float(setting) <= most:
        raise OptionError(f"{name} must be from {least} to {most}, not {setting!r:.80}.")
    return int(setting)


def usable_cores() -> int:
    """Physical cores within the process's affinity and CPU quota, or SPECJAX_THREADS."""
    if threads := whole_setting("SPECJAX_THREADS", 1, _MOST_THREADS):
        return threads
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    version_1 = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    if quota := _cgroup_limits("cpu.max") or _cgroup_limits(*version_1):
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def free_memory(device: Device) -> int:
    """Bytes that can still be allocated on a device."""
    stats = device.memory_stats() or {}
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return max(0, min([psutil.virtual_memory().available, *_room_under_limits()]))


def mappings() -> int:
    """How many memory mappings the process has. It is 0 except on Linux."""
    return len(_proc("self/maps").splitlines())


def mappings_are_scarce() -> bool:
    limit = _proc("sys/vm/max_map_count")
    return bool(limit) and mappings() > _SCARCE_MAPPINGS * int(limit)


def return_freed_memory() -> None:
    """glibc would keep what the compiler has freed, in a pool for each of the threads it ran on."""
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def require_memory(size: int, what: str, remedy: str, device: Device | None = None) -> None:
    """Refuses an allocation that would get the process killed."""
    if size > (free := free_memory(device or default_device())):
        raise ModelError(
            f"Not enough memory for {what}: {size / 1e9:.1f} GB needed, {free / 1e9:.1f} GB free. "
            + remedy
        )


@contextlib.contextmanager
def allocating(what: str, remedy: str) -> Iterator[None]:
    """Turns running out of memory, which `require_memory` cannot always foresee, into an error."""
    try:
        yield
    except Exception as error:  # an unfinished stream is closed at exit, when `jax` may be gone
        kinds = MemoryError, OSError, ValueError, jax.errors.JaxRuntimeError
        if not (isinstance(error, kinds) and is_out_of_memory(error)):
            raise
        reason = str(error).strip().partition("\n")[0][:200] or "an allocation failed"
        raise ModelError(f"Not enough memory for {what} ({reason}). {remedy}") from error


def is_out_of_memory(error: Exception) -> bool:
    """XLA and safetensors give no type or number for it, only these words."""
    words = "RESOURCE_EXHAUSTED", "Out of memory allocating", os.strerror(errno.ENOMEM)
    said = not isinstance(error, SpecjaxError) and any(word in str(error) for word in words)
    return said or isinstance(error, MemoryError)


def device_name(device: Device | None = None) -> str:
    """The name that reports give a device, or the default device."""
    device = device or default_device()
    if device.platform != "cpu":
        return device.device_kind
    return f"{_cpu_info('model name') or platform.machine()}, {usable_cores()} cores"


def processor() -> str:
    """The processor's name and features, since in a virtual machine one name may cover several."""
    return " ".join([platform.machine(), *map(_cpu_info, ("model name", "flags", "Features"))])


def _cpu_info(key: str) -> str:
    lines = _proc("cpuinfo").splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def _proc(name: str) -> str:
    """A file of /proc, which is empty on a system that has none."""
    try:
        return (_PROC / name).read_text(errors="replace")
    except OSError:
        return ""


def _room_under_limits() -> Iterator[int]:
    """The bytes left under each limit: the control groups', `ulimit -d` and `ulimit -v`."""
    process = psutil.Process()
    used = process.memory_info()
    for group in _memory_groups():
        names = f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"
        yield from (limit - used.rss for name in names for limit in _cgroup_limits(name))
    if psutil.LINUX:
        for kind, held in (psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - held


def _memory_groups() -> set[Path]:
    """The process's control group and those above it. Slurm and systemd set limits at any level."""
    lines = (line.split(":", 2) for line in _proc("self/cgroup").splitlines())
    own = [Path(path.lstrip("/")) for _, kinds, path in lines if kinds in ("", "memory")]
    return {Path(), *own, *(parent for group in own for parent in group.parents)}


def _cgroup_limits(*names: str) -> list[int]:
    """The numbers in files of the control group; none if it sets no limit."""
    try:
        words = [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []
