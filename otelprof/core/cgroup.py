"""The limits and counters of this process's control group, under cgroup v1 or v2."""

import re
from pathlib import Path

from otelprof.core import signals

_ROOT = Path("/sys/fs/cgroup")


def read(controller: str, *names: str) -> str:
    """The first of these files that there is, or nothing."""
    with signals.suppress(OSError):
        rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        mounts = [(_ROOT / controller, path) for _, listed, path in rows if controller in listed.split(",")]
        for mount, path in mounts or [(_ROOT, path) for _, listed, path in rows if not listed]:
            # A container has its own group mounted at the root, whatever the path says.
            own = Path(path.lstrip("/"))
            for file in (mount / folder / name for folder in (own, *own.parents) for name in names):
                if file.exists():
                    return file.read_text()
    return ""


def oom_kills() -> int:
    found = re.search(r"^oom_kill (\d+)", read("memory", "memory.events", "memory.oom_control"), re.MULTILINE)
    return int(found[1]) if found else 0
