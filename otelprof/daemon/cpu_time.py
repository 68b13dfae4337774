"""The CPU time that exporting takes."""

import contextlib
import threading
import time

_lock = threading.Lock()
_counted_ns = 0


def take_of_this_process() -> int:
    """Since the last call. One exporter may serve several processes, which then share its time."""
    global _counted_ns
    with _lock:
        earlier, _counted_ns = _counted_ns, time.process_time_ns()
        return _counted_ns - earlier


class ExporterThreads:
    """For an exporter that runs in the job's own process."""

    def __init__(self) -> None:
        self._counted_ns: dict[threading.Thread, int] = {}

    def take(self) -> int:
        """Since the last call."""
        earlier, self._counted_ns = self._counted_ns, {}
        for thread in threading.enumerate():
            if thread.name.startswith("otelprof-") and thread.native_id:
                # The thread may have ended, and `pthread_getcpuclockid` could then crash.
                with contextlib.suppress(OSError):
                    self._counted_ns[thread] = time.clock_gettime_ns(_cpu_clock_of(thread.native_id))
        return sum(spent - earlier.get(thread, 0) for thread, spent in self._counted_ns.items())


def _cpu_clock_of(thread_id: int) -> int:
    """As Linux numbers the clocks of threads."""
    return ~thread_id << 3 | 6
