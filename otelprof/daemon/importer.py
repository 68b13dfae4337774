"""Exports recorded profiles as the processes that made them would have, waiting for the destination."""

import dataclasses
import json
import time
from collections.abc import Callable

from otelprof import _native
from otelprof.core.identity import Identity
from otelprof.core.job import Job
from otelprof.core.options import Options
from otelprof.core.settings import Settings
from otelprof.daemon.exporter import Exporter
from otelprof.daemon.table_keeper import TableKeeper
from otelprof.export.otlp.envelope import Envelope
from otelprof.export.report import Report
from otelprof.ingest import processes as recorded
from otelprof.tables.process import Process

# Profiles that end this close together are of one job, and are shifted as one.
_TOGETHER_NS = 10 * 10**9


class DestinationGone(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Imported:
    """A process may have written several files."""

    counts: bytes
    totals: _native.Snapshot
    report: Report
    tables: TableKeeper


class Importer:
    def __init__(
        self, options: Options, settings: Settings, run_id: str, service: str, retry_seconds: float
    ) -> None:
        self._options = options
        # Nothing would get to scrape a command.
        self._settings = dataclasses.replace(settings, prometheus=None)
        self._identity = recorded.of_run(run_id, service, options)
        self._retry_seconds = retry_seconds
        self._shifts: dict[int, int] = {}
        self._imported: dict[Identity, _Imported] = {}

    @property
    def processes(self) -> list[Process]:
        service = Envelope(self._identity).service
        return [each.tables.process(each.report, service, finished=True) for each in self._imported.values()]

    def shift_to_now(self, profile: _native.Profile) -> None:
        end = profile.end_unix_ns
        near = (shift for other, shift in self._shifts.items() if abs(other - end) < _TOGETHER_NS)
        if (shift := next(near, None)) is None:
            shift = self._shifts[end] = time.time_ns() - end
        profile.shift(shift)

    def export(self, profile: _native.Profile, progress: Callable[[float], None]) -> None:
        """Raises `DestinationGone` once a request has been retried for too long."""
        who = recorded.identify(profile, self._identity)
        pipeline = _native.Pipeline(self._options, self._settings, None, recorded.LABEL_ROOM)
        channel = pipeline.channel()
        if earlier := self._imported.get(who):
            pipeline.resume(earlier.totals)
            channel.save_export_counts(earlier.counts)
        job: Job = {
            "identity": dataclasses.asdict(recorded.with_settings_of(profile, who)),
            "dir": str(self._options.dir),
            "upload": "",
            "library_path": [],
            "oom_kills": 0,
            "ended_normally": True,
            "root_pid": 0,
            "table_requests": 0,
        }
        pipeline.describe(json.dumps(job))
        pipeline.start_exporter()
        exporter = Exporter(
            channel, self._settings, self._retry_seconds, earlier.tables.rollup if earlier else None
        )
        try:
            replay = pipeline.replay(profile, None)
            steps = replay.steps_left
            while _flush_to_exporter(pipeline, exporter) and pipeline.replay_step(replay):
                progress(1 - replay.steps_left / steps)
            delivered = exporter.outputs.sender.wait_until_sent()
        finally:
            while not channel.closed:
                pipeline.close()
                exporter.poll()
            exporter.close(time.monotonic() + 2)
            self._imported[who] = _Imported(
                channel.export_counts(), pipeline.freeze(), exporter.report(), exporter.tables
            )
        if not delivered:
            raise DestinationGone


def _flush_to_exporter(pipeline: _native.Pipeline, exporter: Exporter) -> bool:
    """False if a destination has been retried for too long."""
    while exporter.outputs.sender.wait_for_room():
        has_all = pipeline.publish()
        exporter.poll()
        if has_all:
            return True
    return False
