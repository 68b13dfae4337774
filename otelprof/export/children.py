"""Measures the memory of a job's children, such as a `DataLoader`'s workers."""

import contextlib
import os
import re
import time
from pathlib import Path

_MAX_CHILDREN = 256
_LEAST_SECONDS = 0.25
# Reading takes time for each page. Its share of a core falls from the first of these to the second.
_FIRST_CPU_SHARE, _CPU_SHARE = 0.1, 0.0005
# Until then it reads often enough to show a trend: after this part of the time so far.
_PART = 1 / 20


class ChildMemory:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._due = self._start = time.monotonic()

    def read_if_due(self) -> int | None:
        """The pages that they have written and do not share. The job's own figure has those that it
        shares.
        """
        if time.monotonic() < self._due:
            return None
        began = time.thread_time()
        size = sum(map(_private_bytes, _descendants(self._pid)))
        spent = time.thread_time() - began
        now, wait = time.monotonic(), spent / _CPU_SHARE
        wait = min(wait, max(_PART * (now - self._start), spent / _FIRST_CPU_SHARE)) if size else wait
        self._due = now + max(wait, _LEAST_SECONDS)
        return size


def _descendants(pid: int) -> list[int]:
    found = [pid]
    for parent in found:
        # Any of them may end meanwhile.
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                children = map(int, Path(f"/proc/{parent}/task/{thread}/children").read_bytes().split())
                found += [each for each in children if each != os.getpid()][: _MAX_CHILDREN - len(found)]
    return found[1:]


def _private_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        found = re.search(rb"Private_Dirty: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_bytes())
        return int(found[1]) << 10 if found else 0
    return 0
