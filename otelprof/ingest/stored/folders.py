"""Finds the runs in a folder, and opens them."""

import glob
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from otelprof.core import log
from otelprof.ingest.groups import MemberCount
from otelprof.ingest.stored import summaries
from otelprof.ingest.stored.table_files import Fetch, no_fetch
from otelprof.tables import SUMMARY_SUFFIX
from otelprof.tables.process import Process
from otelprof.tables.run import NoRun, Run


def file_name(text: str) -> str:
    """Different texts give different names, and none of them leaves its folder."""
    safe = re.sub(r"[^\w.-]|^\.", "_", text, flags=re.ASCII)[:80]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def summary_files(folder: Path, run_id: str | None = None) -> list[list[Path]]:
    """Those in each folder of a run. The one that was written last comes first."""
    # A folder's name may also be a scheduler's id, which begins the ids of its launches.
    launches = list(folder.parent.glob(f"{glob.escape(folder.name)}-{'[0-9a-f]' * 8}/*{SUMMARY_SUFFIX}"))
    if not (launches or folder.is_dir()):
        raise NoRun(f"{folder} is not a folder. Run a job with OTELPROF=1 first, or name its OTELPROF_DIR")
    pattern = f"{file_name(run_id) if run_id else '*'}/*{SUMMARY_SUFFIX}"
    files = [*launches, *folder.glob(f"*{SUMMARY_SUFFIX}")] or list(folder.glob(pattern))
    if not files:
        raise NoRun(f"{folder} holds no run: there is no *{SUMMARY_SUFFIX} file in it or in its folders")
    by_folder = defaultdict(list)
    for file in sorted(files, key=_written_at, reverse=True):
        by_folder[file.parent].append(file)
    # A scheduler's id is a link to a run that is listed already.
    return [
        own
        for at, own in by_folder.items()
        if not (at.is_symlink() and at.parent / at.readlink() in by_folder)
    ]


def _written_at(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0


def runs_of(files: Iterable[Path], since_unix_ns: int = 0, fetch: Fetch = no_fetch) -> list[Run]:
    """The one that began last comes first."""
    by_id: dict[str, list[Process]] = defaultdict(list)
    member_count = MemberCount()
    for file in files:
        process = summaries.read(file, member_count, fetch)
        if process and process.start_unix_ns >= since_unix_ns:
            by_id[process.run_id].append(process)
    return sorted(map(Run, by_id.values()), key=lambda run: (-run.first.start_unix_ns, run.first.run_id))


def latest(folder: Path, run_id: str | None = None, since_unix_ns: int = 0, fetch: Fetch = no_fetch) -> Run:
    """The run that `folder` is, or the one in it that was written last."""
    files = summary_files(folder, run_id)[0]
    if not (runs := runs_of(files, since_unix_ns, fetch)):
        raise NoRun(f"{files[0].parent} holds no summary that can be read")
    if others := ", ".join(each.first.run_id for each in runs[1:]):
        log.say_once(
            f"runs in {folder}",
            f"{files[0].parent} holds the files of several runs. This is {runs[0].first.run_id}, and those "
            f"of {others} are left out. Give each run a folder of its own",
        )
    return runs[0]
