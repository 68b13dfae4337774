"""The exporter process. It serves one job, and ends soon after it."""

import contextlib
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from otelprof import _native
from otelprof.core import log
from otelprof.export.death import JobProcess
from otelprof.model.job import Job

# The manual promises that it ends within 10 s of the job.
_FLUSH_SECONDS = 8
_LONGEST_SECONDS = 9
_CHECK_SECONDS = 0.25


def main(name: str, channel: _native.Channel) -> NoReturn:
    ended_at: list[float] = []
    threading.Thread(target=_enforce_deadline, args=(channel, ended_at), daemon=True).start()
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)
        # Under this policy, waking up does not preempt the job.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        with log.contained("this exporter process"):
            _serve(channel, ended_at)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        # Other threads may be stuck on a disk or a socket.
        os._exit(0)


def _serve(channel: _native.Channel, ended_at: list[float]) -> None:
    job: Job = json.loads(channel.job())
    process = JobProcess(job["identity"]["pid"], job["oom_kills"])
    sys.path += [entry for entry in job["library_path"] if entry not in sys.path]
    from otelprof.core.settings import Settings
    from otelprof.export.exporter import POLL_SECONDS, Exporter

    exporter = Exporter(channel, Settings.from_environment())
    while not channel.closed and channel.has_peer():
        exporter.poll()
        process.wait(POLL_SECONDS)
    if channel.stopping_since_ns:
        exporter.close()
    else:
        deadline = min([*ended_at, time.monotonic()]) + _FLUSH_SECONDS
        exporter.close_after_death(process.death(channel.position()), deadline)
    # Whoever reads the job's output is waiting for these to close.
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os.closerange(1, 3)
    channel.stage = _native.Stage.DONE


def _enforce_deadline(channel: _native.Channel, ended_at: list[float]) -> None:
    while channel.has_peer() and not channel.closed:
        time.sleep(_CHECK_SECONDS)
    ended_at.append(time.monotonic())
    time.sleep(_LONGEST_SECONDS)
    os._exit(1)
