"""What the machine lets this process use: cores and memory."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

_ROOT = Path("/")


def _read(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders, in version 1 or 2 of cgroups, whose limits bind this process."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def _sysctl(name: str) -> int:
    """A number from macOS, or 0."""
    number, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(number), ctypes.byref(size), None, 0)
    return number.value


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores, within the affinity mask and any CPU quota."""
    if sys.platform == "darwin":
        return _sysctl("hw.physicalcpu") or 1
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 1) // 2)  # assumes two hardware threads a core
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _control_groups(root, "cpu"):
        older = (_read(group / f"cpu.cfs_{part}_us") for part in ("quota", "period"))
        limit = _read(group / "cpu.max") or "".join(older)
        with suppress(ValueError):
            quota, period = map(int, limit.split())
            if quota > 0:
                cores = min(cores, ceil(quota / period))
    return cores


def available_bytes(root: Path = _ROOT) -> int:
    """Memory that can be had without swapping. Cached files count, since the system gives them up."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which opens with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])
    available = 1024 * _field(_read(root / "proc/meminfo"), "MemAvailable")
    if not available:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    for group in _control_groups(root, "memory"):
        limit = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            usage = _read(group / "memory.stat")
            available = min(available, int(limit) - (_field(usage, "anon") or _field(usage, "total_rss")))
    return max(0, available)


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()
