"""Copies a process's files to `OTELPROF_UPLOAD`, on a thread that nothing else waits for until the stop."""

import contextlib
import contextvars
import math
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from otelprof.core import log, urls
from otelprof.daemon.files import RunFolder
from otelprof.export.otlp.transport import out_of_traces
from otelprof.export.report import ExportCounts
from otelprof.ingest.stored.remote import Store, StoreError

_PASS_SECONDS = 10
# An object cannot be appended to. So a large file waits until it has grown by this share, or for this long.
_LARGE_BYTES = 2**20
_GROWTH = 0.25
_LONGEST_WAIT_SECONDS = 300
# Of each kind. The folder keeps no more.
_KEPT_FILES = 8
# The summary that a hurry is for is still being written.
_HURRY_SECONDS = 0.2
# A stop waits only this long for a store that is known to be away.
_LAST_CHANCE_SECONDS = 0.5


class _Version(NamedTuple):
    size: int
    written_ns: int


class Uploader:
    def __init__(self, url: str, folder: RunFolder, counts: ExportCounts) -> None:
        self._url, self._folder, self._counts = url, folder, counts
        self._store: Store | None = None
        self._sent: dict[str, tuple[_Version, float]] = {}
        self._away_from = math.inf
        self._asked, self._closing = threading.Event(), threading.Event()
        # The context says whose stderr the thread writes to.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(target=run, args=(self._run,), name="otelprof-upload", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        """The job, and this process with it, may be killed next."""
        self._asked.set()

    def close(self, deadline: float) -> None:
        self._closing.set()
        self._asked.set()
        now = time.monotonic()
        self._thread.join(min(deadline - now, _LAST_CHANCE_SECONDS if now > self._away_from else math.inf))
        if behind := len(self._changed()):
            self._counts.add_dropped("uploads", "shutdown", behind)
            log.say(f"{urls.shown(self._url)} lacks the end of {behind} of the files in {self._folder.path}")

    def _run(self) -> None:
        with log.contained("uploading"), out_of_traces():
            is_urgent = True
            while True:
                self._asked.clear()
                is_last = self._closing.is_set()
                self._pass(is_urgent or is_last)
                if is_last:
                    return
                if is_urgent := self._asked.wait(_PASS_SECONDS):
                    self._closing.wait(_HURRY_SECONDS)

    def _changed(self) -> dict[Path, _Version]:
        versions = {}
        for file in self._folder.own_files():
            with contextlib.suppress(OSError):
                status = file.stat()
                versions[file] = _Version(status.st_size, status.st_mtime_ns)
        return {file: own for file, own in versions.items() if self._sent.get(file.name, [None])[0] != own}

    def _is_due(self, file: Path, version: _Version) -> bool:
        sent, at = self._sent.get(file.name, (_Version(0, 0), 0))
        has_grown = version.size < _LARGE_BYTES or version.size > (1 + _GROWTH) * sent.size
        return has_grown or time.monotonic() > at + _LONGEST_WAIT_SECONDS

    def _rotated(self) -> list[str]:
        """Gone from the folder, and with enough newer ones of their kind in the store."""
        alike = defaultdict(list)
        for name in sorted(self._sent, key=lambda name: (len(name), name), reverse=True):
            alike[Path(name).suffix].append(name)
        oldest = (name for own in alike.values() for name in own[_KEPT_FILES:])
        return [name for name in oldest if not (self._folder.path / name).exists()]

    def _pass(self, is_urgent: bool) -> None:
        self._away_from = min(self._away_from, time.monotonic() + _PASS_SECONDS)
        run = self._folder.path.name
        try:
            store = self._store = self._store or Store(self._url)
            for file, version in self._changed().items():
                with contextlib.suppress(OSError):
                    if is_urgent or self._is_due(file, version):
                        store.put(f"{run}/{file.name}", file.read_bytes())
                        self._sent[file.name] = version, time.monotonic()
                        self._away_from = time.monotonic() + _PASS_SECONDS
            for name in self._rotated():
                store.delete(f"{run}/{name}")
                del self._sent[name]
        except StoreError as error:
            self._away_from = 0
            self._counts.add_dropped("uploads", "failed")
            log.say_once(
                "upload",
                f"cannot upload to {urls.shown(self._url)} ({error}). Retrying; `otelprof "
                "doctor` checks the set-up",
            )
        else:
            self._away_from = math.inf
