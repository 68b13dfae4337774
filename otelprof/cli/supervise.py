"""Runs a command with the signals and the exit status that it would have had without `otelprof run`."""

import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_PASSED_ON = {
    signal.SIGALRM,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGURG,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
# Schedulers signal a job's processes one by one.
_SAME_SIGNAL_SECONDS = 0.1


class _SignalProbe:
    """Tells a signal for this process alone from one that every process of the job was sent.

    Nothing in a signal says which it is. So an idle process, with its signals blocked, stands beside the job.
    """

    def __init__(self, command: Sequence[str]) -> None:
        # It has the job's arguments, so that `pkill -f` matches it whenever it matches the job.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def was_sent(self, number: int) -> bool:
        pending = re.findall(
            r"^ShdPnd:\s*(\w+)", Path(f"/proc/{self._process.pid}/status").read_text(), re.MULTILINE
        )
        return any(int(mask, 16) >> (number - 1) & 1 for mask in pending)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def run(command: Sequence[str], environment: dict[str, str]) -> int:
    """Gives the status as `subprocess` does. Raises `OSError` if the command cannot be started."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    # While SIGCHLD is ignored, the kernel throws children's statuses away.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def restore_signals() -> None:
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    probe = _SignalProbe(command)
    job = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=restore_signals)
    while job.poll() is None:
        received = {signal.sigwait({*_PASSED_ON, signal.SIGCHLD})} - {signal.SIGCHLD}
        if not received:
            continue
        time.sleep(_SAME_SIGNAL_SECONDS)
        while another := signal.sigtimedwait(_PASSED_ON, 0):
            received.add(signal.Signals(another.si_signo))
        missed = received
        with contextlib.suppress(OSError):
            # A job that has left the process group does not get what is sent to that.
            if os.getpgid(job.pid) == os.getpgrp():
                missed = {number for number in received if not probe.was_sent(number)}
            # A blocked signal stays pending, so each probe serves once.
            used, probe = probe, _SignalProbe(command)
            used.close()
        for number in missed:
            job.send_signal(number)
    probe.close()
    return job.returncode


def exit_like(status: int) -> NoReturn:
    if status < 0:
        # A core file of this process would replace the job's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    # Python changes its status if it cannot flush stderr.
    os._exit(status if status >= 0 else 128 - status)
