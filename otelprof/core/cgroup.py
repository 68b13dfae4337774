"""The limits and counters of this process's control group, under cgroup v1 or v2."""

import math
import os
import re
from pathlib import Path

from otelprof.core import signals

_ROOT = Path("/sys/fs/cgroup")


def find(controller: str, *names: str) -> Path | None:
    """The first of these files that there is."""
    with signals.suppress(OSError):
        rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        mounts = [(_ROOT / controller, path) for _, listed, path in rows if controller in listed.split(",")]
        for mount, path in mounts or [(_ROOT, path) for _, listed, path in rows if not listed]:
            # A container has its own group mounted at the root, whatever the path says.
            own = Path(path.lstrip("/"))
            for file in (mount / folder / name for folder in (own, *own.parents) for name in names):
                if file.exists():
                    return file
    return None


def read(controller: str, *names: str) -> str:
    with signals.suppress(OSError):
        return file.read_text() if (file := find(controller, *names)) else ""
    return ""


def cores() -> float:
    """Those that this process may run on, or its quota if that is less."""
    quota = (
        read("cpu", "cpu.max") or read("cpu", "cpu.cfs_quota_us") + read("cpu", "cpu.cfs_period_us")
    ).split()
    limited = len(quota) == 2 and all(each.isdecimal() for each in quota)
    return min(len(os.sched_getaffinity(0)), int(quota[0]) / int(quota[1]) if limited else math.inf)


def free_memory() -> int | None:
    """The bytes that can still be taken, within the group's limit and the host's memory."""
    free = []
    with signals.suppress(OSError):
        free += [
            int(kib) << 10 for kib in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
        ]
    limit = read("memory", "memory.max", "memory.limit_in_bytes").strip()
    # The rest of what the group uses is files' pages, which the kernel can take back.
    used = re.findall(
        r"^(?:anon|shmem|total_rss|total_shmem) (\d+)", read("memory", "memory.stat"), re.MULTILINE
    )
    if limit.isdecimal():
        free.append(max(int(limit) - sum(map(int, used[-2:])), 0))
    return min(free, default=None)


def oom_kills() -> int:
    found = re.search(r"^oom_kill (\d+)", read("memory", "memory.events", "memory.oom_control"), re.MULTILINE)
    return int(found[1]) if found else 0
