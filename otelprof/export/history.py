"""Keeps a process's tables on disk, and looks for findings in its history."""

import gzip
import time
from collections import deque
from pathlib import Path

import msgspec

from otelprof.core import cgroup, log
from otelprof.export.appending import append_whole
from otelprof.export.latest_ops import LatestOps
from otelprof.findings import claims, kinds
from otelprof.model.finding import Found
from otelprof.model.history import Histories
from otelprof.model.report import ExportCounts, Report
from otelprof.model.rows import Row, total
from otelprof.model.samples import Sampled, add_samples
from otelprof.store import history as files

_MAX_WAITING_BYTES = 8 * 2**20
# A fast job's rows are written as soon as this much waits. The allocators keep the memory of the largest
# batch, so the exporter would otherwise grow whenever the job ran faster than ever before.
_BATCH_BYTES = 2**20
_ROWS_A_FILE = 25_000
_FILE_BYTES = 5 * 2**20
# The files of rows hold at least the last 100,000 steps.
_FILES = {"rows": 5, "ops": 4}
_PERIODS_SECONDS = 60
# Looking for findings takes at most this share of a core.
_CPU_SHARE = 0.001
_LOGGED = ("regression", "drift", "memory_growth")


class _Appended:
    """One table's files. When the last is full, the oldest is deleted, unless they are those of an import."""

    def __init__(self, kind: str, loss: str, counts: ExportCounts, is_live: bool) -> None:
        self._kind, self._loss, self._counts, self._is_live = kind, loss, counts, is_live
        self._waiting: deque[bytes] = deque()
        self._file: int | None = None
        self._rows_in_file = 0

    @property
    def waiting_bytes(self) -> int:
        return sum(map(len, list(self._waiting)))

    def add(self, rows: bytes) -> None:
        if not self._is_live or self.waiting_bytes < _MAX_WAITING_BYTES:
            self._waiting.append(rows)
        else:
            self._counts.add_dropped(self._loss, "queue_full", rows.count(b"\n"))

    def take(self) -> list[bytes]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def append(self, summary: Path, rows: bytes) -> None:
        if not rows:
            return
        if self._file is None:
            # An exporter that died may have left half a row.
            self._file = max(files.numbered(summary, self._kind), default=-1) + 1
        path = files.path_of(summary, self._kind, self._file)
        try:
            summary.parent.mkdir(parents=True, exist_ok=True)
            append_whole(path, gzip.compress(rows, compresslevel=4))
        except OSError:
            self._counts.add_dropped(self._loss, "unwritable", rows.count(b"\n"))
            raise
        self._rows_in_file += rows.count(b"\n")
        if path.stat().st_size >= _FILE_BYTES or self._rows_in_file >= _ROWS_A_FILE:
            self._file, self._rows_in_file = self._file + 1, 0
            for oldest in list(files.numbered(summary, self._kind).values())[
                : (1 - _FILES[self._kind]) * self._is_live
            ]:
                oldest.unlink()
                # Coarse rows stand in for the steps.
                self._counts.add_dropped("op_files", "rotated", self._kind == "ops")


def _replace(summary: Path, kind: str, content: object) -> None:
    draft = summary.with_name(f".{summary.name}.{kind}.tmp")
    try:
        draft.write_bytes(msgspec.json.encode(content))
        draft.replace(files.path_of(summary, kind))
    finally:
        draft.unlink(missing_ok=True)


class HistoryKeeper:
    """One thread adds rows, and another calls `update`, because the disk may hang."""

    def __init__(self, counts: ExportCounts, is_live: bool) -> None:
        self._counts = counts
        self._is_live = is_live
        self.steps = _Appended("rows", "history_rows", counts, is_live)
        self.ops = _Appended("ops", "op_rows", counts, is_live)
        self._latest_ops = LatestOps()
        self._history_findings: list[Found] = []
        self._histories: Histories | None = None
        self._periods_due = self._findings_due = 0.0
        self._has_new_rows = True
        self._sampled: dict[str, Sampled] = {}
        self._logged: set[str] = set()

    @property
    def has_full_batch(self) -> bool:
        return self.steps.waiting_bytes >= _BATCH_BYTES

    def add_ops(self, rows: bytes) -> None:
        self.ops.add(rows)
        self._latest_ops.add(rows)

    def update(self, summary: Path, report: Report, last: bool) -> None:
        """Raises `OSError` if a file cannot be written. The findings are current all the same."""
        histories = self._histories = self._histories or self._resume(summary, report)
        pieces = self.steps.take()
        # Decoded rows are larger than their text, so only one piece is decoded at a time.
        for piece in pieces:
            histories.add(decoded := msgspec.json.Decoder(Row).decode_lines(piece))
            if report.identity.world_size > 1:
                add_samples(self._sampled, decoded)
                times = ({each.group: each.time_ns} for row in decoded for each in row.collectives)
                self._counts.collective_ns = total([self._counts.collective_ns, *times])
        rows = b"".join(pieces)
        self._has_new_rows |= bool(rows)
        try:
            self.steps.append(summary, rows)
        finally:
            if self._has_new_rows and (last or time.monotonic() >= self._findings_due):
                self._has_new_rows = False
                began = time.thread_time()
                self._find(histories, report)
                self._findings_due = time.monotonic() + (time.thread_time() - began) / _CPU_SHARE
            with log.contained("looking for waste"):
                if self._latest_ops.update(report, histories, last):
                    self._counts.costs = self._latest_ops.costs
                    self._counts.set_findings(self._history_findings + self._latest_ops.findings)
        self.ops.append(summary, b"".join(self.ops.take()))
        if histories.by_name and (last or time.monotonic() >= self._periods_due):
            self._periods_due = time.monotonic() + _PERIODS_SECONDS
            _replace(summary, "periods", [each.folded() for each in histories.by_name.values()])
        if self._sampled and (rows or last):
            _replace(summary, "sampled", self._sampled)

    def _resume(self, summary: Path, report: Report) -> Histories:
        """An exporter that died has left a history. An import replaces an earlier one of the same files."""
        self._logged = {each.subject for each in report.findings if each.kind in _LOGGED}
        if not (self._is_live or self._counts.is_resumed):
            for file in files.all_of(summary):
                file.unlink(missing_ok=True)
        try:
            if self._counts.is_resumed and report.identity.world_size > 1:
                self._sampled = files.sampled(summary)
            return Histories(files.histories(summary))
        except (OSError, ValueError):
            return Histories()

    def _find(self, histories: Histories, report: Report) -> None:
        pasts = histories.pasts()
        for past in pasts:
            past.known, past.free_on_host = report.findings, cgroup.free_memory() if self._is_live else None
            past.ranks_on_host, past.profiled_since = (
                report.identity.ranks_on_host(),
                report.identity.profiled_since,
            )
            past.device_capacity = max(
                (each.capacity_bytes for each in report.totals.device_memory.values()), default=0
            )
        findings = [found for past in pasts for found in claims.found_by(kinds.OF_HISTORY, past)]
        self._history_findings = findings
        self._counts.set_findings(findings + self._latest_ops.findings)
        rank = f"rank {report.identity.rank}: " if report.identity.world_size > 1 else ""
        for each in findings:
            # One change can look sudden at first and gradual later.
            topic = each.subject if each.kind in _LOGGED and each.subject != "collective" else None
            if self._is_live and topic is not None and topic not in self._logged:
                self._logged.add(topic)
                log.say(rank + each.title)
