"""Rolls a process's rows up, and keeps its tables on disk."""

import gzip
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from otelprof.core import cgroup, log
from otelprof.daemon.detector_schedule import DetectorSchedule
from otelprof.daemon.row_appender import Piece, RowAppender
from otelprof.export.report import ExportCounts, Report
from otelprof.ingest.groups import MemberCount
from otelprof.ingest.stored import summaries, table_files
from otelprof.ingest.stored.table_files import StoredTables
from otelprof.tables import encoding
from otelprof.tables.process import Process
from otelprof.tables.rollup import Rollup
from otelprof.tables.rows import RecordedStep, Row, total
from otelprof.tables.step_tables import Tables

# A fast job's rows are written as soon as this much waits. The allocators keep the memory of the largest
# batch, so the exporter would otherwise grow whenever the job ran faster than ever before.
_BATCH_BYTES = 2**20
# A reader adds the rows that have been appended since.
_ROLLUP_SECONDS = 60


class TableKeeper:
    """One thread adds rows, and another calls `update`, because the disk may hang. Any may read."""

    def __init__(self, counts: ExportCounts, is_live: bool, rollup: Rollup | None = None) -> None:
        """An import passes `rollup` on from one of a process's files to the next."""
        self._counts, self._is_live = counts, is_live
        self._lock = threading.Lock()
        self.rollup = rollup or Rollup()
        self._must_resume = counts.is_resumed and rollup is None
        self._must_clear = not (is_live or counts.is_resumed)
        self._rows, self._ops = RowAppender("rows", counts, is_live), RowAppender("ops", counts, is_live)
        # The recorded step whose pieces are still coming, and its rows so far.
        self._arriving: tuple[RecordedStep, int] | None = None
        self._has_new_rows = self._has_unwritten_rows = self._has_new_recorded = False
        self._rollup_due = 0.0
        self._free_host_bytes: int | None = None
        self.detectors = DetectorSchedule(logs=is_live)

    @property
    def has_full_batch(self) -> bool:
        return self._rows.waiting_bytes >= _BATCH_BYTES

    def add_rows(self, text: bytes) -> None:
        rows: list[Row] = encoding.decoder(Row).decode_lines(text)
        self._rows.add(Piece(text, len(rows)))
        with self._lock:
            self.rollup.add(rows)
            self._has_new_rows = self._has_unwritten_rows = True
            self._has_new_recorded |= any(row.replaces for row in rows)
        if times := [
            {sums.group: sums.time_ns} for row in rows if not row.replaces for sums in row.collectives
        ]:
            self._counts.collective_ns = total([self._counts.collective_ns, *times])

    def add_ops(self, header: dict[str, Any], text: bytes) -> None:
        """A step whose first or last piece is missing, as when an exporter has died, is left out."""
        if "step" in header:
            self._arriving = (
                msgspec.convert(header["step"], RecordedStep, dec_hook=encoding.site_from_json),
                0,
            )
        if self._arriving is None:
            return
        step, rows = self._arriving[0], self._arriving[1] + text.count(b"\n")
        step.pieces.append(gzip.compress(text, compresslevel=4))
        self._arriving = (step, rows) if header["ops"] else None
        if self._arriving is None:
            if step.is_deep:
                self._ops.add(Piece(b"".join(step.pieces), rows, is_packed=True))
            with self._lock:
                self.rollup.add_recorded(step)
                self._has_new_recorded = True

    def tables(self) -> tuple[Tables, list[Row]]:
        """With the overall rows."""
        with self._lock:
            return Tables.of(self.rollup), self.rollup.overall()

    def summary(self, report: Report, service: str, finished: bool) -> bytes:
        with self._lock:
            overall = self.rollup.overall()
        return self._summary(report, service, finished, overall)

    def process(self, report: Report, service: str, finished: bool) -> Process:
        """As a reader of its files would see it."""
        tables, overall = self.tables()
        process: Process = encoding.decoder(Process).decode(self._summary(report, service, finished, overall))
        process.tables = tables
        return process

    def _summary(self, report: Report, service: str, finished: bool, overall: list[Row]) -> bytes:
        return report.as_stored(
            service,
            finished,
            overall=overall,
            cache=self.detectors.cache,
            free_host_bytes=self._free_host_bytes,
            ranks_on_host=report.identity.ranks_on_host() if self._is_live else 1,
        )

    def update(self, summary: Path, report: Report, is_last: bool) -> None:
        """Raises `OSError` if a file cannot be written. The findings are current all the same."""
        try:
            self._take_over(summary)
            self._rows.append(summary)
            self._ops.append(summary)
            self._write_rollup(summary, is_last)
        finally:
            has_new_rows, self._has_new_rows = self._has_new_rows, False
            if has_new_rows and self._is_live:
                self._free_host_bytes = cgroup.free_memory()
            with log.contained("looking for findings"):
                self.detectors.run(lambda: self.process(report, "", False), has_new_rows, is_last)

    def _take_over(self, summary: Path) -> None:
        """An exporter that died has left its tables. An import replaces an earlier one of the same files."""
        must_clear, must_resume = self._must_clear, self._must_resume
        self._must_clear = self._must_resume = False
        if must_clear:
            for file in table_files.all_of(summary):
                file.unlink(missing_ok=True)
        if must_resume and summary.exists() and (process := summaries.read(summary, MemberCount())):
            self.detectors.resume(process)
            stored = StoredTables(summary, process)
            earlier = stored.rollup()
            earlier.recent.clear()
            earlier.recent.extend(stored.all_recent())
            recorded = stored.all_recorded()
            with self._lock:
                earlier.add(Tables.of(self.rollup).steps())
                for step in (*recorded, *self.rollup.recorded()):
                    earlier.add_recorded(step)
                self.rollup = earlier

    def _write_rollup(self, summary: Path, is_last: bool) -> None:
        if self._has_new_recorded:
            with self._lock:
                self._has_new_recorded, recorded = False, self.rollup.recorded()
            _replace(summary, "recorded", recorded)
        if self._has_unwritten_rows and (is_last or time.monotonic() >= self._rollup_due):
            self._rollup_due = time.monotonic() + _ROLLUP_SECONDS
            with self._lock:
                self._has_unwritten_rows, ranges = False, self.rollup.ranges()
            _replace(summary, "rollup", ranges)


def _replace(summary: Path, kind: str, lines: Sequence[object]) -> None:
    draft = summary.with_name(f".{summary.name}.{kind}.tmp")
    try:
        summary.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(gzip.compress(encoding.ENCODER.encode_lines(lines), compresslevel=4))
        draft.replace(table_files.path_of(summary, kind))
    finally:
        draft.unlink(missing_ok=True)
