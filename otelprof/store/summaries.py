"""The summary file that each process keeps up to date."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from otelprof.core import log
from otelprof.model.run import Process
from otelprof.sources import bounded
from otelprof.sources.groups import MemberCount

# A new field with a default needs no new format. Any other change needs one, and a migration.
FORMAT = 3
# A summary, or a file of coarse rows or samples, is usually under 2 MiB.
MAX_BYTES = 256 * 2**20
# A process counts at most 32, and each costs a pass over its rows.
_MAX_STEP_NAMES = 128
# The time that a migration's patterns take grows with the square of a text's length.
_LONGEST_SENTENCE = 4096
# Format 1 had these beside a step's other totals. They are still written there, for scripts that read them.
_FIRST_COUNTERS = ("flops", "captured_ns", "captured_waiting_ns")


# Format 2 has only an error's words to show that it came from a collective.
_PEER_ERROR = re.compile(
    r"^\S*(Dist\w*Error|RuntimeError)\b.*(gloo|nccl|by peer|broken pipe|barrier)", re.IGNORECASE
)


class _Header(msgspec.Struct):
    format: int
    start_unix_ns: int = 0


def _gather_counters(stored: dict[str, Any]) -> None:
    for step in stored["steps"].values():
        step["counters"] = {key: step[key] for key in _FIRST_COUNTERS}


def _take_fields_from_sentences(stored: dict[str, Any]) -> None:
    if (step := stored.get("open_step")) and step["handling"]:
        step["waits_for_ranks"] = bool(_PEER_ERROR.search(step["handling"][:_LONGEST_SENTENCE]))
    for incident in stored["incidents"]:
        text = incident["explanation"][:_LONGEST_SENTENCE]
        incident["waits_for_ranks"] = bool(re.search(r"^no activity .* in (gloo|nccl|xccl|ucc|mpi):", text))
        incident["waits_for_ranks"] |= incident["kind"] == "error" and bool(_PEER_ERROR.search(text))
        if found := re.search(r" at (\S+:\d+ in \S+)$", text):
            incident["site"] = incident.get("site") or found[1]
        if found := re.search(r"killed by (\w+)$", text):
            incident["signal"] = found[1]
        if found := re.match(r"out of memory on ([\w:]*\w)", text):
            incident["memory"] = {"device": found[1]}
    for finding in stored.get("history_findings", ()):
        if finding["kind"] == "memory_growth":
            finding["ends_run_in_ns"] = 1 if "will be full" in finding["title"] else None
        finding["place"] = "" if " in " in finding["subject"] else finding["subject"]


# Each changes a summary of that format into one of the next.
_MIGRATIONS = {1: _gather_counters, 2: _take_fields_from_sentences}


def as_stored(process: Process) -> dict[str, Any]:
    stored: dict[str, Any] = {"format": FORMAT, **msgspec.to_builtins(process)}
    for step in stored["steps"].values():
        step.update({key: step["counters"].get(key, 0) for key in _FIRST_COUNTERS})
    return stored


def started_at(file: Path) -> int | None:
    """When the session that wrote this summary began, if it can be read."""
    try:
        return msgspec.json.decode(bounded.read_whole(file, MAX_BYTES), type=_Header).start_unix_ns
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None


def read(file: Path, member_count: MemberCount) -> tuple[Process, int] | None:
    """With the format in which it was stored. `member_count` is shared by the files of one folder."""
    try:
        process, format = _decode(bounded.read_whole(file, MAX_BYTES))
        if len(process.steps) > _MAX_STEP_NAMES:
            raise ValueError(f"it has over {_MAX_STEP_NAMES} names of steps")
        member_count.add(process.trail)
        return process, format
    except (AttributeError, KeyError, TypeError, RecursionError):
        log.say(f"{file} is left out: it is not an otelprof summary")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.say(f"{file} is left out: {getattr(error, 'strerror', None) or error}")
    return None


def _decode(text: bytes) -> tuple[Process, int]:
    format = msgspec.json.decode(text, type=_Header).format
    if format > FORMAT:
        raise ValueError(f"its format, {format}, needs a newer otelprof")
    if format == FORMAT:
        return msgspec.json.decode(text, type=Process), format
    stored = json.loads(text)
    for older in range(format, FORMAT):
        _MIGRATIONS[older](stored)
    return msgspec.convert(stored, Process), format
