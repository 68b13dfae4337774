"""Local output: a folder a run, and in it each process's traces, summary and scrape target."""

import contextlib
import contextvars
import errno
import functools
import glob
import itertools
import json
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from otelprof import _native
from otelprof.core import log
from otelprof.core.identity import Identity
from otelprof.daemon.appending import append_whole
from otelprof.daemon.table_keeper import TableKeeper
from otelprof.export.otlp.envelope import Envelope
from otelprof.export.otlp.transport import Undelivered
from otelprof.export.report import Ending, ExportCounts, Report
from otelprof.ingest.stored import summaries, table_files
from otelprof.ingest.stored.folders import file_name
from otelprof.tables import SUMMARY_SUFFIX

# With the summary and the history, these stay within 256 MiB.
_FILE_BYTES = 25 * 2**20
_FILES = 8
# Held until the end, so that the last summary has room on a disk that others have filled.
_RESERVE_BYTES = 128 * 2**10
_SUMMARY_SECONDS = 5
_FIRST_WRITE_SECONDS = 1


class RunFolder:
    def __init__(self, root: Path, identity: Identity, counts: ExportCounts, keeps_earlier: bool) -> None:
        """Without `keeps_earlier`, a summary of the same process is replaced, as an import needs."""
        self.path = root / file_name(identity.run_id)
        is_scheduled = identity.scheduler_id and identity.run_id.startswith(identity.scheduler_id + "-")
        self._link = root / file_name(identity.scheduler_id) if is_scheduled else None
        self._host = file_name(identity.host)
        self.stem = f"rank{identity.rank}-{self._host}-{identity.pid}"
        self._counts = counts
        self._reserve = self.path / f".{self.stem}.reserve"
        self._summary = None if keeps_earlier else self.path / (self.stem + SUMMARY_SUFFIX)
        # Outside the run's folder, because Prometheus takes a wildcard only in a path's last part.
        self._target = root / "targets" / f"{self.stem}.json"

    def link_scheduler_id(self) -> None:
        """A folder with the scheduler's id leads to its latest launch, where the file system has links."""
        if self._link is not None:
            draft = self.path / f".{self.stem}.link"
            with contextlib.suppress(OSError):
                self.path.mkdir(parents=True, exist_ok=True)
                draft.symlink_to(self.path.name)
                try:
                    draft.replace(self._link)
                except IsADirectoryError:
                    draft.unlink()

    def summary_file(self, report: Callable[[], Report]) -> Path:
        self._summary = self._summary or self._own_summary(report().identity.start_unix_ns)
        return self._summary

    def write_summary(
        self, report: Callable[[], Report], encode: Callable[[Report], bytes], is_urgent: bool
    ) -> None:
        """On a full disk, the process's other files make room for an urgent one: it may be the last."""
        while True:
            file = self.summary_file(report)
            error = self._replace(file, encode(report()))
            is_full = error is not None and error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not (is_full and is_urgent and self._delete_least_needed(file)):
                return

    def hold_reserve(self, holds: bool) -> None:
        with contextlib.suppress(OSError):
            # Zeros would take no room on a file system that compresses.
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES)) if holds else self._reserve.unlink()

    def trace_files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.path.glob(glob.escape(self.stem) + "-[0-9]*.jsonl"), key=_number_of)

    def _delete_least_needed(self, summary: Path) -> bool:
        for what, files in (
            ("", [self._reserve]),
            ("trace_files", self.trace_files()),
            ("history_files", table_files.all_of(summary)),
        ):
            for file in files:
                with contextlib.suppress(OSError):
                    file.unlink()
                    if what:
                        self._counts.add_dropped(what, "disk_full")
                    return True
        return False

    def _own_summary(self, start_unix_ns: int) -> Path:
        """Each start has a file of its own. An exporter that takes over from another finds the same one."""
        names = itertools.chain([self.stem], (f"{self.stem}.{number}" for number in itertools.count(2)))
        paths = (self.path / (name + SUMMARY_SUFFIX) for name in names)
        return next(
            each for each in paths if not os.path.exists(each) or summaries.started_at(each) == start_unix_ns
        )

    def own_files(self) -> list[Path]:
        """The most needed first."""
        tables = reversed(table_files.all_of(self._summary)) if self._summary else ()
        return [*filter(None, [self._summary]), *tables, *reversed(self.trace_files())]

    def unlist_the_dead(self) -> None:
        """Their ports may be taken again. Only for a process's start, since later the dead are its peers."""
        for entry in self._target.parent.glob("rank*.json"):
            listed = re.fullmatch(rf"rank\d+-{re.escape(self._host)}-(\d+)", entry.stem)
            if listed and not os.path.exists(f"/proc/{listed[1]}"):
                with contextlib.suppress(OSError):
                    entry.unlink()

    def list_target(self, address: str, service: str, ending: Ending | None = None) -> None:
        """Nothing can scrape a process that has gone, so its target's labels say how it ended."""
        # Prometheus runs as another user, whom the job's umask may shut out.
        with contextlib.suppress(OSError):
            for folder in (self._target.parent.parent, self._target.parent):
                if not folder.exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    folder.chmod(folder.stat().st_mode | 0o055)
        labels = {"job": service, **(ending._asdict() if ending else {})}
        self._replace(
            self._target, json.dumps([{"targets": [address], "labels": labels}]).encode(), is_public=True
        )

    def unlist_target(self) -> None:
        with contextlib.suppress(OSError):
            self._target.unlink()

    def warn(self, error: OSError) -> None:
        log.say_once(
            "files",
            f"cannot write to {self.path} ({error.strerror}), so local output is lost. "
            "Set OTELPROF_DIR to a folder that can be written",
        )

    def _replace(self, path: Path, content: bytes, is_public: bool = False) -> OSError | None:
        """A reader sees the old content or the new, even if the process is killed."""
        draft = self.path / f".{path.name}.tmp"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            if is_public:
                # Some mounted file systems have no modes.
                with contextlib.suppress(OSError):
                    draft.chmod(draft.stat().st_mode | 0o044)
            path.parent.mkdir(exist_ok=True)
            draft.replace(path)
        except OSError as error:
            self.warn(error)
            with contextlib.suppress(OSError):
                draft.unlink()
            return error
        return None


class SummaryWriter:
    """Keeps the summary, the tables and the scrape target current.

    It has a thread of its own, since the disk may hang.
    """

    def __init__(
        self,
        folder: RunFolder,
        tables: TableKeeper,
        report: Callable[[], Report],
        envelope: Envelope,
        address: str | None,
    ) -> None:
        self._folder = folder
        self._tables = tables
        self._report = report
        self._envelope = envelope
        self._finished = self._is_ending = False
        self._closing = self._is_urgent = False
        self._asked = threading.Event()
        self._listed = threading.Event()
        self._flushes: deque[threading.Event] = deque()
        # The context says whose stderr the thread writes to.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(
            target=run, args=(self._run, address), name="otelprof-files", daemon=True
        )
        self._thread.start()
        self._listed.wait(_FIRST_WRITE_SECONDS)

    def add_rows(self, rows: bytes) -> None:
        self._tables.add_rows(rows)
        if self._tables.has_full_batch:
            self._asked.set()

    def write_soon(self) -> None:
        self._is_urgent = True
        self._asked.set()

    def flush(self, finished: bool, seconds: float) -> None:
        """After the last step. Waits so long for the files to be whole, and for the last findings."""
        self._finished = finished
        # In this order, so that the update which takes the flush does not then yield to it.
        self._is_urgent = True
        self._flushes.append(done := threading.Event())
        self._asked.set()
        done.wait(seconds)

    def close(self, deadline: float) -> None:
        self._closing = True
        self._asked.set()
        self._thread.join(deadline - time.monotonic())

    def _write_tables(self, is_last: bool) -> None:
        with log.contained("this write of the tables"):
            try:
                self._tables.write(self._folder.summary_file(self._report), is_last)
            except OSError as error:
                self._folder.warn(error)

    def _write_summary(self, finished: bool, is_urgent: bool) -> None:
        with log.contained("this write of the summary"):
            encode = functools.partial(
                self._tables.summary, service=self._envelope.service, finished=finished
            )
            self._folder.write_summary(self._report, encode, is_urgent)

    def _must_yield(self) -> bool:
        """The analysis stops between two detectors if someone waits for the files."""
        return self._is_urgent or self._closing

    def _update(self, is_closing: bool) -> None:
        flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
        is_urgent, self._is_urgent = self._is_urgent or is_closing or bool(flushes), False
        self._is_ending |= is_closing or bool(flushes)
        finished = self._finished and self._is_ending
        self._write_tables(self._is_ending)
        # The process may end before a slow analysis does, so all else is left in order first.
        if self._is_ending:
            self._folder.hold_reserve(False)
        with log.contained("unlisting the scrape target"):
            if finished and self._report().ended_normally:
                self._folder.unlist_target()
        if is_urgent or not self._listed.is_set():
            self._write_summary(finished, is_urgent)
        if not (self._listed.is_set() or self._is_ending):
            self._folder.hold_reserve(True)
        self._listed.set()
        if not is_closing:
            with log.contained("looking for findings"):
                self._tables.analyse(self._report, self._is_ending, self._must_yield)
            self._write_summary(finished, is_urgent)
        for done in flushes:
            done.set()

    def _run(self, address: str | None) -> None:
        if address:
            self._folder.unlist_the_dead()
        service = None
        while True:
            self._asked.clear()
            listed, service = service, self._envelope.service
            if address and service != listed:
                self._folder.list_target(address, service)
            if listed is None:
                self._folder.link_scheduler_id()
            last = self._closing
            self._update(last)
            if last:
                break
            self._asked.wait(_SUMMARY_SECONDS)
        # The target of a job that died stays listed, so that Prometheus sees it go down.
        if address and (ending := self._report().ending):
            self._folder.list_target(address, service, ending)
        elif self._finished:
            self._folder.unlist_target()


class FileSink:
    """Traces in the OTLP file format. When the last file is full, the oldest is deleted."""

    def __init__(self, folder: RunFolder, counts: ExportCounts) -> None:
        self._folder = folder
        self._counts = counts
        self._number = -1

    def _last_number(self) -> int:
        """An earlier session of this process may have left some files."""
        return max(map(_number_of, self._folder.trace_files()), default=0)

    def _path(self, number: int) -> Path:
        return self._folder.path / f"{self._folder.stem}-{number:04}.jsonl"

    def send(self, request: bytes) -> int:
        line = _native.otlp_json_line(request)
        try:
            self._folder.path.mkdir(parents=True, exist_ok=True)
            self._make_room(len(line))
            append_whole(self._path(self._number), line)
        except OSError as error:
            self._folder.warn(error)
            raise Undelivered("unwritable", "") from None
        return 0

    def _make_room(self, size: int) -> None:
        is_first = self._number < 0
        self._number = self._last_number() if is_first else self._number
        path = self._path(self._number)
        if path.exists() and (path.stat().st_size + size > _FILE_BYTES or (is_first and _is_cut_short(path))):
            self._number += 1
            if (oldest := self._path(self._number - _FILES)).exists():
                oldest.unlink()
                self._counts.add_dropped("trace_files", "rotated")

    def close(self) -> None:
        pass


def _number_of(trace_file: Path) -> int:
    return int(re.findall(r"\d+", trace_file.name)[-1])


def _is_cut_short(path: Path) -> bool:
    """An exporter that was killed may have left half a line, which would spoil the next."""
    with open(path, "rb") as file:
        file.seek(max(path.stat().st_size - 1, 0))
        return file.read() not in (b"", b"\n")
