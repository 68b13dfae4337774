"""Reads what a `RUN` argument names: a run's folder, a folder of runs, or trace files."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from otelprof import _native
from otelprof.core import log, urls
from otelprof.core.options import Options
from otelprof.core.settings import Settings
from otelprof.ingest import dumps, files, processes, snapshots
from otelprof.ingest.stored import folders, summaries
from otelprof.ingest.stored.remote import Copy
from otelprof.ingest.stored.table_files import Fetch
from otelprof.tables import SUMMARY_SUFFIX
from otelprof.tables.process import Process
from otelprof.tables.run import NoRun, Run

_DISK_SECONDS = 60


def default_folder() -> Path:
    return Path(os.environ.get("OTELPROF_DIR") or "otelprof-out")


class Source(contextlib.ExitStack):
    """The local paths for some `RUN` arguments. Those of URLs hold copies, from `refresh` until the exit."""

    def __init__(self, names: Sequence[str | os.PathLike[str]], every_run: bool = False) -> None:
        super().__init__()
        self._copies: list[Copy] = []
        self.paths = [self._path_of(os.fspath(name), every_run) for name in names]
        self.folder = self.paths[0] if self.paths else default_folder()
        self.is_remote = bool(self._copies)

    def _path_of(self, name: str, every_run: bool) -> Path:
        if not urls.is_url(name):
            return Path(name)
        scratch = self.enter_context(tempfile.TemporaryDirectory(prefix="otelprof-"))
        self._copies.append(Copy(name, Path(scratch), every_run))
        return self._copies[-1].path

    def refresh(self) -> None:
        for each in self._copies:
            each.refresh()

    def fetch(self, start: Path, suffix: str) -> None:
        for each in self._copies:
            each.fetch(start, suffix)


@contextlib.contextmanager
def as_folder(paths: Sequence[Path], max_spans: int | None = None) -> Iterator[Path]:
    """Trace files are imported into a temporary folder. Their traces are kept if `max_spans` is given."""
    if stepless := _read_stepless(paths):
        with tempfile.TemporaryDirectory(prefix="otelprof-") as folder:
            for each in stepless:
                Path(folder, f"rank{each.rank}{SUMMARY_SUFFIX}").write_bytes(summaries.encoded(each))
            yield Path(folder)
        return
    if not (paths and are_trace_files(paths)):
        yield paths[0] if paths else default_folder()
        return
    from otelprof.daemon.importer import Importer

    with tempfile.TemporaryDirectory(prefix="otelprof-") as folder:
        options = Options.resolve({"dir": folder, "max_spans": max_spans})
        settings = dataclasses.replace(Settings.for_nothing(), to_files=max_spans is not None)
        service = processes.service_named_after(paths[0])
        importer = Importer(options, settings, options.run_id or "trace-files", service, _DISK_SECONDS)
        log.skip_topic("outputs")
        for profile in _profiles(paths):
            importer.export(profile, lambda share: None)
        yield Path(folder)


def all_runs(folder: Path, fetch: Fetch) -> list[Run]:
    """The latest first."""
    if not (
        runs := [run for own in folders.summary_files(folder) for run in folders.runs_of(own, fetch=fetch)]
    ):
        raise NoRun(f"{folder} holds no summary that can be read")
    return runs


def are_trace_files(paths: Sequence[Path]) -> bool:
    """Or other files of torch's."""
    (first, *others) = paths
    if others or not first.is_dir():
        return bool(others) or first.exists()
    has_run = any(any(first.glob(f"{folder}*{SUMMARY_SUFFIX}")) for folder in ("", "*/"))
    return not has_run and bool(dumps.find(paths) or snapshots.find(paths) or files.find(paths)[0])


def _read_stepless(paths: Sequence[Path]) -> list[Process]:
    """Files that torch writes without its profiler."""
    if not (paths and are_trace_files(paths)):
        return []
    service = processes.service_named_after(paths[0])
    if found := dumps.find(paths):
        return dumps.read(found, service)
    # A folder often holds both a snapshot and the traces of the same job.
    has_traces = any(each.is_dir() for each in paths) and files.find(paths)[0]
    return [] if has_traces else snapshots.read(snapshots.find(paths), service)


def _profiles(paths: Sequence[Path]) -> Iterator[_native.Profile]:
    found, empty = files.find(paths)
    for folder in empty:
        raise NoRun(f"{folder} holds no *.json or *.gz file")
    for path in found:
        try:
            profile = files.read(path)
        except _native.Unreadable as error:
            raise NoRun(f"{path} cannot be read: {error}") from None
        files.warn_of_damage(path, profile)
        yield profile
