"""Children that end at once, as when each task or request is forked, are exported as if they were one
process.

Otherwise each would leave files and series of its own.
"""

import json
import time

from otelprof import _native
from otelprof.core.job import Job
from otelprof.core.settings import Settings
from otelprof.daemon.exporter import Exporter
from otelprof.daemon.merging import merged
from otelprof.export.totals import Totals
from otelprof.tables import encoding

_FLUSH_SECONDS = 3


class _Shared(Exporter):
    """It has the first child's identity."""

    def __init__(self, first: _native.Channel) -> None:
        self._sum = encoding.decoder(Totals).decode(first.totals())
        super().__init__(first, Settings.from_environment())
        self.job["ended_normally"] = False

    def add(self, channel: _native.Channel) -> None:
        self._sum = merged(self._sum, encoding.decoder(Totals).decode(channel.totals()))
        self._take_all(channel)

    def _totals(self) -> bytes:
        return encoding.ENCODER.encode(self._sum)

    def _needs_port(self) -> bool:
        return True


class ShortLived:
    """One thread at a time calls in."""

    def __init__(self) -> None:
        self._exporter: _Shared | None = None

    def take(self, channel: _native.Channel) -> bool:
        """False if this process, which has ended, is a rank or of another run."""
        job: Job = json.loads(channel.job())
        if job["identity"]["world_size"] > 1 or (
            self._exporter and _run_of(job) != _run_of(self._exporter.job)
        ):
            return False
        if self._exporter:
            self._exporter.add(channel)
        else:
            self._exporter = _Shared(channel)
        self.poll()
        return True

    def poll(self) -> None:
        if self._exporter:
            self._exporter.poll()

    def close(self) -> None:
        if self._exporter:
            self._exporter.job["ended_normally"] = True
            self._exporter.close(time.monotonic() + _FLUSH_SECONDS)


def _run_of(job: Job) -> tuple[str, ...]:
    return job["dir"], job["identity"]["run_id"], job["identity"]["application_service"]
