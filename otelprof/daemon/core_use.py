"""Finds who has a job's cores while its steps wait for one."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from otelprof.core import processes
from otelprof.daemon.children import descendants

_LEAST_SECONDS = 0.25
# A reading takes time for each thread of the job, so in the long run it is held to this share of a core.
_CPU_SHARE = 0.002
# The first readings come sooner, so that a short job has some.
_FIRST_READINGS = 4
_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")


class Reading(NamedTuple):
    """CPU time so far, in nanoseconds."""

    # Of all that has run on the job's cores, with what a hypervisor has taken.
    busy_ns: int
    # By id, for the process's threads, its descendants, and the other ranks with theirs.
    threads: dict[int, int]
    children: dict[int, int]
    ranks: dict[int, int]


def taken_between(earlier: Reading, later: Reading) -> dict[str, int]:
    """The keys are those of `Process.cores_taken_ns`."""

    def used(before: dict[int, int], after: dict[int, int]) -> list[int]:
        return [max(cpu_ns - before.get(task, 0), 0) for task, cpu_ns in after.items()]

    threads = sorted(used(earlier.threads, later.threads))
    children, ranks = sum(used(earlier.children, later.children)), sum(used(earlier.ranks, later.ranks))
    others = later.busy_ns - earlier.busy_ns - sum(threads) - children - ranks
    # The busiest thread is taken to be the one that runs the steps.
    return {"threads": sum(threads[:-1]), "children": children, "ranks": ranks, "others": max(others, 0)}


class CoreUse:
    def __init__(self, pid: int, steps_wait: Callable[[], bool]) -> None:
        self._pid, self._steps_wait = pid, steps_wait
        self._due = 0.0
        self._readings = 0
        self._last: Reading | None = None
        self._taken_ns = Counter[str]()

    def read_if_due(self, ranks_on_host: Callable[[], int]) -> dict[str, int] | None:
        """The sums so far, if they have changed. Nothing is read for a job whose steps do not wait."""
        if time.monotonic() < self._due:
            return None
        began, earlier, self._last = time.thread_time(), self._last, None
        if not self._steps_wait():
            self._due = time.monotonic() + _LEAST_SECONDS
            return None
        # The job may have ended, and a sandbox may hide /proc.
        with contextlib.suppress(OSError, ValueError, IndexError):
            self._last = read(self._pid, ranks_on_host())
        self._readings += 1
        wait = (time.thread_time() - began) / _CPU_SHARE if self._readings > _FIRST_READINGS else 0
        self._due = time.monotonic() + max(wait, _LEAST_SECONDS)
        if not (earlier and self._last):
            return None
        self._taken_ns.update(taken_between(earlier, self._last))
        return dict(self._taken_ns)


def read(pid: int, ranks_on_host: int) -> Reading:
    cores = os.sched_getaffinity(pid)
    children = descendants(pid)
    ranks = _other_ranks(pid, children) if ranks_on_host > 1 else []
    threads = map(int, os.listdir(f"/proc/{pid}/task"))
    exporter_ns = time.process_time_ns() if os.sched_getaffinity(0) <= cores else 0
    return Reading(
        _busy_ns(cores) - exporter_ns,
        _cpu_times({thread: f"{pid}/task/{thread}" for thread in threads}, cores),
        _cpu_times({child: str(child) for child in children}, cores),
        _cpu_times({rank: str(rank) for rank in ranks}, cores),
    )


def _other_ranks(pid: int, children: list[int]) -> list[int]:
    """With their descendants. A host's ranks have one parent, which may itself be the first rank."""
    parent = int(processes.process_status(pid)[1])
    program = os.readlink(f"/proc/{pid}/exe")
    ranks = []
    for relative in {parent, *descendants(parent)} - {pid, *children}:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{relative}/exe") == program:
                ranks.append(relative)
    return ranks


def _cpu_times(folders: dict[int, str], cores: set[int]) -> dict[int, int]:
    """Of the threads or processes that may run on these cores."""
    times = {}
    for task, folder in folders.items():
        with contextlib.suppress(OSError):
            if cores & os.sched_getaffinity(task):
                status = Path(f"/proc/{folder}/stat").read_bytes().rpartition(b")")[2].split()
                times[task] = _TICK_NS * (int(status[11]) + int(status[12]))
    return times


def _busy_ns(cores: set[int]) -> int:
    names, ticks = {f"cpu{core}" for core in cores}, 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split(maxsplit=9)
        if name in names:
            user, nice, system, _idle, _waiting, interrupts, soft_interrupts, stolen = map(int, counts[:8])
            ticks += user + nice + system + interrupts + soft_interrupts + stolen
    return _TICK_NS * ticks
