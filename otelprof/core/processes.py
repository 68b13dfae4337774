"""Tells the processes that run a model from those that only import torch on their behalf.

Others, such as a script that calls `torch.multiprocessing.spawn`, stay silent by never running one.
"""

import functools
import multiprocessing
import os
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path

from otelprof.core import signals

_LAUNCHERS = {"otelprof", "torchrun", "accelerate", "accelerate-launch", "deepspeed"}
_LAUNCHER_MODULES = {
    "otelprof",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
}


def process_status(pid: int) -> list[bytes]:
    """The fields of `/proc/PID/stat`, from the state on. The name before them may hold spaces."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def is_running(pid: int) -> bool:
    with signals.suppress(OSError):
        return process_status(pid)[:1] not in ([], [b"Z"])
    return False


@functools.cache
def root_pid() -> int:
    """The process that has forked or spawned this one, or else this one.

    Forked children inherit the answer.
    """
    parent = multiprocessing.parent_process()
    return (parent and parent.pid) or os.getpid()


def main_module() -> str | None:
    """The `NAME` of `python -m NAME`. While it is being imported, `sys.argv` does not hold it yet."""
    arguments = len(sys.argv) - 1
    before = sys.orig_argv[: len(sys.orig_argv) - arguments]
    return before[-1] if before[-2:-1] == ["-m"] else None


def is_helper() -> bool:
    script = Path(sys.argv[0] if sys.argv else "")
    if multiprocessing.parent_process() is not None or is_being_spawned():
        return is_loader_worker(multiprocessing.current_process())
    return (
        script.name in _LAUNCHERS
        or main_module() in _LAUNCHER_MODULES
        or script.parent.name == "compile_worker"
    )


def is_loader_worker(process: BaseProcess) -> bool:
    target = getattr(process, "_target", None)
    return str(getattr(target, "__module__", "")).endswith("._utils.worker")


def is_being_spawned() -> bool:
    """A spawned child imports its parent's script before it learns what it is to run."""
    return hasattr(multiprocessing.current_process(), "_inheriting")
