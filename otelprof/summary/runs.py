"""The summary file that each process keeps up to date, and how a run's files are found."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import cast

from otelprof import _native, log
from otelprof.report import Report, Totals

FORMAT = 1
SUFFIX = ".summary.json"


class Process(Totals):
    format: int
    run_id: str
    service: str
    torch_version: str
    rank: int
    world_size: int
    host: str
    pid: int
    start_unix_ns: int
    finished: bool
    bucket_bounds_ns: list[int]
    exported_spans: int


class NoRun(Exception):
    pass


def file_name(text: str) -> str:
    """Different texts give different names, and none of them leaves its folder."""
    safe = re.sub(r"[^\w.-]|^\.", "_", text, flags=re.ASCII)[:80]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def content(report: Report, service: str, finished: bool) -> Process:
    stored = {
        "format": FORMAT,
        **dataclasses.asdict(report.identity),
        "service": service,
        "finished": finished,
        "bucket_bounds_ns": _native.DURATION_BUCKETS_NS,
        **report.totals,
        "dropped": [[what, reason, count] for (what, reason), count in report.dropped.items()],
        "exported_spans": report.exported_spans,
    }
    return cast(Process, stored)


def latest(folder: Path, run_id: str | None = None, since_unix_ns: int = 0) -> list[Process]:
    """The processes of the run that `folder` is, or of the one in it that was written last."""
    if not folder.is_dir():
        raise NoRun(f"{folder} is not a folder. Run a job with OTELPROF=1 first, or name its OTELPROF_DIR")
    pattern = f"{file_name(run_id) if run_id else '*'}/*{SUFFIX}"
    files = list(folder.glob(f"*{SUFFIX}")) or list(folder.glob(pattern))
    if not files:
        raise NoRun(f"{folder} holds no run: there is no *{SUFFIX} file in it or in its folders")
    run = max(files, key=lambda file: file.stat().st_mtime_ns).parent
    readable = filter(None, (_read(file) for file in files if file.parent == run))
    processes = [process for process in readable if process["start_unix_ns"] >= since_unix_ns]
    if not processes:
        raise NoRun(f"{run} holds no summary that can be read")
    return sorted(processes, key=lambda process: (process["rank"], process["start_unix_ns"]))


def _read(file: Path) -> Process | None:
    try:
        process: Process = json.loads(file.read_bytes())
        if (
            isinstance(process, dict)
            and isinstance(process.get("format"), int)
            and process["format"] > FORMAT
        ):
            raise ValueError(f"its format, {process['format']}, needs a newer otelprof")
        if not isinstance(process, dict) or Process.__required_keys__ - {"fault"} - process.keys():
            raise ValueError("it is not an otelprof summary")
    except (OSError, ValueError) as error:
        log.say(f"{file} is left out: {error}")
        return None
    process.setdefault("fault", "")
    return process
