"""The exporter process.

It serves a process and its children, each on threads of its own, and ends with them.
"""

import contextlib
import gc
import json
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from otelprof import _native
from otelprof.core import log, processes
from otelprof.core.job import Job
from otelprof.daemon.death import JobProcess
from otelprof.daemon.reception import Client, Reception

if TYPE_CHECKING:
    from otelprof.daemon.short_lived import ShortLived

# The manual promises that it has finished with a process within 10 s of that process's end.
_FLUSH_SECONDS = 8
_LONGEST_SECONDS = 9
_CHECK_SECONDS = 0.25
# A child that ends within this time of its first step shares one summary with others of its kind.
_SHORT_SECONDS = 1
# How long it waits for the next child, once none is left.
_LINGER_SECONDS = 60
# A stopped exporter would hold the job's stderr open after the job has gone.
_LONGEST_STOP_SECONDS = 5


def main(name: str, reception: Reception) -> NoReturn:
    with contextlib.suppress(OSError, ValueError):
        Path("/proc/self/comm").write_text(name)
        # Under this policy, waking up does not preempt the job.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    _or_exit(_Family(reception).run)
    os._exit(0)


def _or_exit(work: Callable[[], None]) -> None:
    """After a fault of its own it ends, and the job's processes start another."""
    try:
        work()
    except BaseException as error:
        log.say(f"internal error; this exporter process ends, and the job runs on ({error!r})")
        sys.excepthook(*sys.exc_info())
        # Other threads may be stuck on a disk or a socket.
        os._exit(1)


class _Family:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception
        # The process that all the others descend from, once one of those has come.
        self._root = 0
        self._pids: dict[int, int] = {}
        self._last_client_at = time.monotonic()
        self._short_lived: ShortLived | None = None
        # It also keeps two threads from importing the libraries at once.
        self._short_lived_lock = threading.Lock()

    def run(self) -> None:
        reception = self._reception
        while not self._was_told_to_end():
            _native.continue_in(_LONGEST_STOP_SECONDS)
            reception.has_news.clear()
            for client in list(reception.clients.values()):
                self._supervise(client)
            with reception.lock:
                is_settled = all(each.ended_at is None for each in reception.clients.values())
                finishing = reception.finishing if is_settled else []
                reception.finishing = [] if finishing else reception.finishing
            if finishing or not (reception.clients or self._expects_children()):
                self._close_short_lived()
                self._root = 0
                self._exit_if_alone()
                for connection in finishing:
                    connection.close()
            elif self._short_lived:
                with self._short_lived_lock:
                    self._short_lived.poll()
            reception.has_news.wait(_CHECK_SECONDS)
        self._close_short_lived()

    def _was_told_to_end(self) -> bool:
        """By the job, which may then wait for its descendants.

        A scheduler's signal must not end the report.
        """
        sent = signal.sigtimedwait({signal.SIGTERM}, 0)
        return sent is not None and sent.si_pid != 0 and sent.si_pid in (self._root, *self._pids.values())

    def _expects_children(self) -> bool:
        return processes.is_running(self._root) and time.monotonic() < self._last_client_at + _LINGER_SECONDS

    def _supervise(self, client: Client) -> None:
        now = self._last_client_at = time.monotonic()
        if not client.is_taken:
            client.is_taken = True
            serve = lambda: _or_exit(lambda: self._serve(client))  # noqa: E731
            threading.Thread(target=serve, name="otelprof-client", daemon=True).start()
        if client.ended_at is None and client.has_ended:
            client.ended_at = now
        elif client.ended_at is not None and now > client.ended_at + _LONGEST_SECONDS:
            self._release(client)

    def _serve(self, client: Client) -> None:
        channel = client.channel
        job: Job = json.loads(channel.job())
        process = JobProcess(job["identity"]["pid"], job["oom_kills"])
        self._pids[client.id] = job["identity"]["pid"]
        self._root = job["root_pid"] or self._root
        sys.path += [entry for entry in job["library_path"] if entry not in sys.path]
        with log.written_to(client.streams[1]), contextlib.closing(process):
            is_shared = job["root_pid"] != 0 and self._share_if_short_lived(client, process)
            if not is_shared:
                self._export(client, process)
        self._release(client)
        if not is_shared:
            # An exporter's objects refer to each other, and hold the channel's memory.
            gc.collect()

    def _share_if_short_lived(self, client: Client, process: JobProcess) -> bool:
        deadline = time.monotonic() + _SHORT_SECONDS
        while not client.has_ended and time.monotonic() < deadline:
            process.wait(_CHECK_SECONDS / 10)
        if not (client.has_ended and processes.is_running(self._root)):
            return False
        if not client.channel.stopping_since_ns and process.death(client.channel.position()):
            return False
        with self._short_lived_lock:
            from otelprof.daemon.short_lived import ShortLived

            self._short_lived = self._short_lived or ShortLived()
            return self._short_lived.take(client.channel)

    def _export(self, client: Client, process: JobProcess) -> None:
        with self._short_lived_lock:
            from otelprof.core.settings import Settings
            from otelprof.daemon.exporter import POLL_SECONDS, Exporter

        channel = client.channel
        exporter = Exporter(channel, Settings.from_environment())
        while not client.has_ended:
            exporter.poll()
            process.wait(POLL_SECONDS)
        if channel.stopping_since_ns:
            exporter.close()
        else:
            deadline = (client.ended_at or time.monotonic()) + _FLUSH_SECONDS
            exporter.close_after_death(process.death(channel.position()), deadline)

    def _release(self, client: Client) -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        with self._reception.lock:
            # Whoever reads the job's output is waiting for its streams to close.
            self._reception.release(client)
            self._pids.pop(client.id, None)
            client.channel.stage = _native.Stage.DONE
            if not self._root and self._short_lived is None:
                self._exit_if_alone()
        self._reception.has_news.set()

    def _close_short_lived(self) -> None:
        with self._short_lived_lock:
            if self._short_lived:
                self._short_lived.close()
            self._short_lived = None

    def _exit_if_alone(self) -> None:
        with self._reception.lock:
            if not self._reception.clients and self._short_lived is None:
                os._exit(0)
