"""What this process may use of the machine."""

import math
import os
import platform
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh

from specjax.errors import ModelError, OptionError

Device = Any
"""A `jax.Device`, which JAX gives no type that a checker accepts."""

_CGROUP = Path("/sys/fs/cgroup")
_MOST_THREADS = 1024
"""More than any machine has cores, so a larger setting is a mistake."""


def default_device(mesh: Mesh | None = None) -> Device:
    """Where new arrays go: this host's first device of a mesh, or by `jax.default_device`."""
    if mesh is not None:
        return (mesh.local_devices or list(mesh.devices.flat))[0]
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def usable_cores() -> int:
    """Physical cores within the process's affinity and CPU quota, or SPECJAX_THREADS."""
    if setting := os.environ.get("SPECJAX_THREADS"):
        if not setting.isdecimal() or not 1 <= int(setting) <= _MOST_THREADS:
            raise OptionError(
                f"SPECJAX_THREADS must be from 1 to {_MOST_THREADS}, not {setting!r}."
            )
        return int(setting)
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
    limits = _cgroup_limits("memory.max") or _cgroup_limits("memory/memory.limit_in_bytes")
    held = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - held for limit in limits)])


def require_memory(size: int, what: str, remedy: str, device: Device | None = None) -> None:
    """Refuses an allocation that would get the process killed."""
    if size > (free := free_memory(device or default_device())):
        raise ModelError(
            f"Not enough memory for {what}: {size / 1e9:.1f} GB needed, {free / 1e9:.1f} GB free. "
            + remedy
        )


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
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def _cgroup_limits(*names: str) -> list[int]:
    """The numbers in files of the control group; none if it sets no limit."""
    try:
        words = [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []
