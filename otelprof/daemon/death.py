"""Works out how a job ended, when it ended without stopping otelprof.

The exporter is not its parent, and so cannot wait for it.
"""

import contextlib
import fcntl
import os
import select
import signal
import struct
import time

from otelprof.core import cgroup
from otelprof.core.job import Position
from otelprof.core.processes import process_status
from otelprof.tables.incidents import Incident

# A process that was caught between two steps was idle only if that gap was unusually long.
_LEAST_IDLE_NS = 50_000_000
_IDLE_AFTER_USUAL_GAPS = 5
_SURELY_IDLE_NS = 1_000_000_000
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE}
# The kernel counts a kill before its victim has gone, which can take seconds.
_OOM_MEMORY_SECONDS = 5
_STATUS_WAIT_SECONDS = 0.5

# `struct pidfd_info`, as far as its exit code. Linux has it from 6.15.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")
_PF_EXITING = 4


class JobProcess:
    def __init__(self, pid: int, oom_kills: int) -> None:
        self._pid = pid
        self._status: int | None = None
        self._pidfd: list[int] = []
        self._ends = select.poll()
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd.append(os.pidfd_open(pid))
            self._ends.register(self._pidfd[0], select.POLLIN)
        # The older of the two is from before any kill that could be this job's.
        self._oom_kills = (oom_kills, oom_kills)
        self._next_count = time.monotonic() + _OOM_MEMORY_SECONDS

    def close(self) -> None:
        while self._pidfd:
            os.close(self._pidfd.pop())

    def wait(self, seconds: float) -> None:
        """Returns early if the process ends, since its parent will soon take its status away."""
        if self._ends.poll(1000 * seconds) and self._read_status() is None:
            time.sleep(seconds)
        if time.monotonic() >= self._next_count:
            self._next_count = time.monotonic() + _OOM_MEMORY_SECONDS
            self._oom_kills = (self._oom_kills[1], cgroup.oom_kills())

    def _read_status(self) -> int | None:
        with contextlib.suppress(OSError, IndexError):
            fields = process_status(self._pid)
            if int(fields[6]) & _PF_EXITING:
                self._status = int(fields[49])
        for pidfd in self._pidfd:
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                mask, status = _PIDFD_INFO.unpack(answer)
                self._status = status if mask & _PIDFD_INFO_EXIT else self._status
        return self._status

    def death(self, position: Position) -> Incident | None:
        """`None` if the process has finished: it said so, was stopped while idle, or runs another program."""
        if position["has_finished"]:
            return None
        deadline = time.monotonic() + _STATUS_WAIT_SECONDS
        while self._read_status() is None and os.path.exists(f"/proc/{self._pid}"):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.01)
        code = None if self._status is None else os.waitstatus_to_exitcode(self._status)
        lacked_memory = code in (None, -signal.SIGKILL) and cgroup.oom_kills() > self._oom_kills[0]
        return describe(position, was_idle(position), code, lacked_memory)


def was_idle(position: Position) -> bool:
    unusual = min(_IDLE_AFTER_USUAL_GAPS * position["usual_gap_ns"], _SURELY_IDLE_NS)
    return not position["in_step"] and position["idle_ns"] > max(unusual, _LEAST_IDLE_NS)


def describe(position: Position, was_idle: bool, code: int | None, lacked_memory: bool) -> Incident | None:
    """`code` is as `subprocess` gives it, if it is known."""
    crashed = lacked_memory or (code is not None and (code > 0 or -code in _CRASHES))
    between_tasks = position.get("waits_for_task", False)
    has_no_work = between_tasks or (was_idle and not (position["trains"] or position["step_name"] == "train"))
    if has_no_work and not crashed:
        return None
    step = f"step {position['number']}"
    step = step if position["step_name"] == "train" else f"{position['step_name']} {step}"
    if between_tasks:
        where = "between two tasks"
    elif not position["in_step"]:
        where = f"after {step}"
    else:
        where = f"in {step}" + (f", in the {position['phase']} phase" if position["phase"] != "other" else "")
    if lacked_memory:
        how = ": the kernel killed it for lack of memory"
    elif code is not None:
        how = f": it exited at once with status {code}" if code >= 0 else f": it was killed by {_name(-code)}"
    else:
        how = ""
    cause = "memory" if lacked_memory else "unknown"
    return Incident(
        "died",
        position["step_name"],
        position["number"],
        time.time_ns(),
        position["idle_ns"],
        phase=position["phase"] if position["in_step"] else "",
        cause=cause,
        explanation=f"died {where}{how}",
        signal=_name(-code) if code is not None and code < 0 else "",
    )


def _name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
