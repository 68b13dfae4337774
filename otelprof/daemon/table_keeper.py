"""Rolls a process's rows up, and keeps its tables on disk."""

import gzip
import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from otelprof.core import cgroup
from otelprof.daemon.detector_schedule import DetectorSchedule
from otelprof.daemon.row_appender import Piece, RowAppender
from otelprof.export.report import ExportCounts, Report
from otelprof.ingest.groups import MemberCount
from otelprof.ingest.stored import summaries, table_files
from otelprof.ingest.stored.table_files import StoredTables
from otelprof.tables import encoding
from otelprof.tables.process import Cache, Process
from otelprof.tables.rollup import Rollup
from otelprof.tables.rows import RecordedStep, Row, total
from otelprof.tables.step_tables import Tables

# A fast job's rows are written as soon as this much waits. The allocators keep the memory of the largest
# batch, so the exporter would otherwise grow whenever the job ran faster than ever before.
_BATCH_BYTES = 2**20
# A reader adds the rows that have been appended since.
_ROLLUP_SECONDS = 60
# The reader of a running job derives what a detector has yet to see. With more ranks that would take too
# long, so it gets what each detector last found.
_MAX_RANKS_TO_DERIVE = 16
_LATEST_STEPS = 16
# A step's row arrives within this time.
_ROW_DELAY_NS = 10**9


class TableKeeper:
    """One thread adds rows. Another calls `write` and `analyse`, since the disk may hang. Any may read."""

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
        self._has_new_facts = self._has_unwritten_rows = self._has_new_recorded = self._is_ending = False
        self._rollup_due = 0.0
        self.free_host_bytes: int | None = None
        self.cores_taken_ns: dict[str, int] = {}
        self.detectors = DetectorSchedule(logs=is_live, earlier=counts.findings)

    @property
    def has_full_batch(self) -> bool:
        return self._rows.waiting_bytes >= _BATCH_BYTES

    def add_rows(self, text: bytes) -> None:
        rows: list[Row] = encoding.decoder(Row).decode_lines(text)
        self._rows.add(Piece(text, len(rows)))
        with self._lock:
            self.rollup.add(rows)
            self._has_new_facts = self._has_unwritten_rows = True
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
            if not header["ops"]:
                self._counts.add_dropped("recorded_steps", "exporter_died")
            return
        step, rows = self._arriving[0], self._arriving[1] + text.count(b"\n")
        step.pieces.append(gzip.compress(text, compresslevel=4))
        self._arriving = (step, rows) if header["ops"] else None
        if self._arriving is None:
            if step.is_deep:
                self._ops.add(Piece(b"".join(step.pieces), rows, is_packed=True))
            with self._lock:
                is_kept = self.rollup.add_recorded(step)
                self._has_new_facts = self._has_new_recorded = True
            if not is_kept:
                self._counts.add_dropped("recorded_steps", "table_full")

    def tables(self) -> tuple[Tables, list[Row]]:
        """With the overall rows."""
        with self._lock:
            return Tables.of(self.rollup), self.rollup.overall()

    def steps_wait_for_cores(self) -> bool:
        """The latest steps have lost a tenth of their time so, and the job has not gone idle since."""
        with self._lock:
            latest = list(itertools.islice(reversed(self.rollup.recent), _LATEST_STEPS))
        waited = sum(row.waits_ns.get("core", 0) + row.waits_ns.get("quota", 0) for row in latest)
        wall = sum(row.wall_ns for row in latest)
        return 10 * waited > wall and time.time_ns() - latest[0].end_unix_ns < wall + _ROW_DELAY_NS

    def summary(self, report: Report, service: str, finished: bool) -> bytes:
        with self._lock:
            overall = self.rollup.overall()
        may_lag = report.identity.world_size > _MAX_RANKS_TO_DERIVE and not self._is_ending
        cache = self.detectors.latest_cache() if may_lag else self.detectors.current_cache()
        return self._summary(report, service, finished, overall, cache)

    def process(self, report: Report, service: str, finished: bool) -> Process:
        """As a reader of its files would see it."""
        tables, overall = self.tables()
        stored = self._summary(report, service, finished, overall, self.detectors.current_cache())
        process: Process = encoding.decoder(Process).decode(stored)
        process.tables = tables
        return process

    def _summary(
        self, report: Report, service: str, finished: bool, overall: list[Row], cache: Cache
    ) -> bytes:
        return report.as_stored(
            service,
            finished,
            overall=overall,
            cache=cache,
            free_host_bytes=self.free_host_bytes,
            cores_taken_ns=self.cores_taken_ns,
            ranks_on_host=report.identity.ranks_on_host() if self._is_live else 1,
        )

    def write(self, summary: Path, is_last: bool) -> None:
        """Raises `OSError` if a file cannot be written. `analyse` works all the same."""
        has_new_facts, self._has_new_facts = self._has_new_facts, False
        if has_new_facts or (is_last and not self._is_ending):
            self.detectors.note_new_facts()
        self._is_ending |= is_last
        if has_new_facts and self._is_live:
            self.free_host_bytes = cgroup.free_memory()
        self._take_over(summary)
        self._rows.append(summary)
        self._ops.append(summary)
        self._write_rollup(summary, is_last)

    def analyse(self, report: Callable[[], Report], is_last: bool, must_yield: Callable[[], bool]) -> None:
        self.detectors.run(lambda: self.process(report(), "", False), is_last, must_yield)

    def _take_over(self, summary: Path) -> None:
        """An exporter that died has left its tables. An import replaces an earlier one of the same files."""
        must_clear, must_resume = self._must_clear, self._must_resume
        self._must_clear = self._must_resume = False
        if must_clear:
            for file in table_files.all_of(summary):
                file.unlink(missing_ok=True)
        if must_resume and summary.exists() and (process := summaries.read(summary, MemberCount())):
            # The summary may count rows that were never appended, and the files may have later ones.
            process.finished = False
            stored = StoredTables(summary, process)
            earlier, recent, recorded = stored.rollup(), stored.all_recent(), stored.all_recorded()
            with self._lock:
                earlier.add(Tables.of(self.rollup).steps())
                earlier.recent.clear()
                earlier.recent.extend([*recent, *self.rollup.recent])
                for step in (*recorded, *self.rollup.recorded()):
                    earlier.add_recorded(step)
                self.rollup = earlier
                self._has_unwritten_rows = True
            self.detectors.note_new_facts()

    def _write_rollup(self, summary: Path, is_last: bool) -> None:
        try:
            if self._has_unwritten_rows and (is_last or time.monotonic() >= self._rollup_due):
                self._rollup_due = time.monotonic() + _ROLLUP_SECONDS
                with self._lock:
                    self._has_unwritten_rows, ranges = False, self.rollup.ranges()
                _replace(summary, "rollup", table_files.as_stored(ranges))
            if self._has_new_recorded:
                with self._lock:
                    self._has_new_recorded, recorded = False, self.rollup.recorded()
                _replace(summary, "recorded", table_files.recorded_as_stored(recorded))
        except OSError:
            # The next write tries both files again.
            self._has_unwritten_rows = self._has_new_recorded = True
            raise


def _replace(summary: Path, kind: str, content: bytes) -> None:
    draft = summary.with_name(f".{summary.name}.{kind}.tmp")
    try:
        summary.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(table_files.path_of(summary, kind))
    finally:
        draft.unlink(missing_ok=True)
