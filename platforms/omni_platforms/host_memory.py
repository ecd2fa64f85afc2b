"""The host's memory: what this process holds, and what its machine or container allows it."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    total: int
    free: int  # counting the page cache, which the kernel gives up on demand


class _CgroupFiles(NamedTuple):
    folder: str  # under the mount
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # keys of memory.stat


_V1 = _CgroupFiles(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def _read_cgroup(folder: Path, files: _CgroupFiles) -> Memory | None:
    """None if it sets no limit."""
    try:
        limit = int((folder / files.limit).read_text())
    except (OSError, ValueError):  # v2 writes "max"
        return None
    used = 0
    with suppress(OSError):  # sandboxes such as gVisor give the limit without the statistics
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        page_cache = sum(int(statistics.get(key, 0)) for key in files.page_cache)
        used = int((folder / files.usage).read_text()) - page_cache
    return Memory(limit, max(limit - used, 0))


def _cgroup_limits() -> Iterator[Memory]:
    """Of this process's cgroup and those above it. A container may see only its own, as the root."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files, own = _V1 if controllers else _V2, Path(path.lstrip("/"))
        for cgroup in (own, *own.parents):
            if memory := _read_cgroup(CGROUP_MOUNT / files.folder / cgroup, files):
                yield memory


def host_memory() -> Memory:
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *_cgroup_limits()]
    return Memory(min(bound.total for bound in bounds), min(bound.free for bound in bounds))


def trim_heap() -> None:
    """Have glibc return the free pages in the middle of its heap. Other C libraries have no such call."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def peak_resident_memory() -> int:
    """The process's high-water mark, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows has none

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
