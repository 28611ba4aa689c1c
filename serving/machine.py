"""The CPUs and memory that this process may really use, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroups and their parents, in both versions' layouts."""
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (relative, *relative.parents))


def _words(group: Path, *names: str) -> list[str]:
    paths = [group / name for name in names]
    return [word for path in paths if path.exists() for word in path.read_text().split()]


def cpus() -> int:
    count = len(os.sched_getaffinity(os.getpid()))  # A loading thread has fewer.
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                count = min(count, math.ceil(int(quota) / int(period)))
    return count


def free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        names = "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"
        match _words(group, *names):
            case [limit, used] if limit.isdigit():
                words = _words(group, "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                # Cached files count as used, but give way.
                cached = sum(
                    stat.get(f"total_{key}", stat.get(key, 0))
                    for key in ("inactive_file", "active_file")
                )
                free = min(free, int(limit) - int(used) + cached)
    return free
