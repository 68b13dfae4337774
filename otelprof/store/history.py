"""The files that hold a process's tables, beside its summary.

Rows are lines of JSON, and are appended to numbered files as members of a gzip stream. The coarse rows are
few, and are rewritten.
"""

import bisect
import glob
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from otelprof.core import log
from otelprof.model import SUMMARY_SUFFIX
from otelprof.model.history import History
from otelprof.model.rows import PAUSES, UNTIMED, OpRow, Row
from otelprof.model.run import Tables
from otelprof.model.samples import Sample, Sampled
from otelprof.model.totals import StepTotals
from otelprof.sources import bounded
from otelprof.store import row_files, summaries

_ENCODER = msgspec.json.Encoder()
# Only the first few steps of a name are judged again, and each costs a search of the rows.
_MAX_REJUDGED = 256
# Makes sure that the files whose paths begin and end so are there.
Fetch = Callable[[Path, str], None]
# Whole lines of JSON, after the file to name if one of them is damaged.
_Text = tuple[Path, bytes]


def no_fetch(start: Path, suffix: str) -> None:
    """For a local folder."""


def path_of(summary: Path, kind: str, number: int | None = None) -> Path:
    """`kind` is `rows` or `ops`, which are numbered, or else `periods` or `sampled`."""
    return Path(
        str(summary).removesuffix(SUMMARY_SUFFIX) + ("." if number is None else f".{number:04}.") + kind
    )


def numbered(summary: Path, kind: str) -> dict[int, Path]:
    stem = summary.name.removesuffix(SUMMARY_SUFFIX)
    files = summary.parent.glob(f"{glob.escape(stem)}.*.{kind}")
    numbers = ((file.name.removeprefix(f"{stem}.").removesuffix(f".{kind}"), file) for file in files)
    return dict(sorted((int(number), file) for number, file in numbers if number.isdecimal()))


def all_of(summary: Path) -> list[Path]:
    """The least needed first."""
    return [
        *numbered(summary, "ops").values(),
        *numbered(summary, "rows").values(),
        path_of(summary, "sampled"),
        path_of(summary, "periods"),
    ]


def sampled(summary: Path) -> dict[str, Sampled]:
    """Raises `OSError` or `ValueError`."""
    text = bounded.read_whole(path_of(summary, "sampled"), summaries.MAX_BYTES)
    try:
        return msgspec.json.decode(text, type=dict[str, Sampled])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError("it is damaged") from error


def histories(summary: Path, format: int = 3) -> list[History]:
    """Raises `OSError` or `ValueError`."""
    text = bounded.read_whole(path_of(summary, "periods"), summaries.MAX_BYTES)
    try:
        if format >= 3:
            return msgspec.json.decode(text, type=list[History])
        return [
            msgspec.convert({"name": each["name"], "rows": list(_rows_of_periods(each))}, History)
            for each in msgspec.json.decode(text)
        ]
    except (msgspec.DecodeError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError("it is damaged") from error


def _rows_of_periods(history: Any) -> Iterator[dict[str, Any]]:
    for period in history["whole"]["periods"]:
        yield period | {
            "number": period["first"],
            "name": history["name"],
            "time_ns": sum(time for phase, time in period["phases_ns"].items() if phase not in PAUSES),
            "elements": round(period["elements"]),
            "lines": [[site, "", "", "", False, time] for site, time in period["sites_ns"].items()],
            "counts": {"ops": period["recorded"]},
        }


class _Key(msgspec.Struct, gc=False):
    name: str
    number: int
    end_unix_ns: int
    outcome: str = ""


class StoredTables(Tables):
    def __init__(
        self, summary: Path, totals: dict[str, StepTotals], finished: bool, format: int, fetch: Fetch
    ) -> None:
        self._summary, self._totals, self._finished, self._format = summary, totals, finished, format
        self._fetch = fetch

    def steps(self) -> Iterator[Row]:
        return (row for file, text in self._step_texts() for row in row_files.decode(text, Row, file))

    def ops(self) -> Iterator[OpRow]:
        return (row for file, text in self._texts("ops") for row in row_files.decode(text, OpRow, file))

    def steps_as_json(self, is_checked: bool) -> Iterator[bytes]:
        """Checking leaves out damaged lines, but takes longer than a query does."""
        return _as_json(self._step_texts(), Row, is_checked)

    def ops_as_json(self, is_checked: bool) -> Iterator[bytes]:
        return _as_json(self._texts("ops"), OpRow, is_checked)

    def sampled(self, name: str) -> list[Sample]:
        if self._format < 3:
            return []
        self._fetch(path_of(self._summary, ""), ".sampled")
        try:
            return sampled(self._summary).get(name, Sampled()).samples
        except (OSError, ValueError) as error:
            if self._finished:
                log.say_once(
                    "sampled",
                    f"{path_of(self._summary, 'sampled')} cannot be read, so ranks are compared by their "
                    f"means: {getattr(error, 'strerror', error)}",
                )
            return []

    def trace_files(self) -> list[Path]:
        """Every start of otelprof in one process writes to the same ones."""
        stem = re.sub(r"\.\d+$", "", self._summary.name.removesuffix(SUMMARY_SUFFIX))
        self._fetch(self._summary.with_name(f"{stem}-"), ".jsonl")
        return sorted(self._summary.parent.glob(f"{glob.escape(stem)}-[0-9]*.jsonl"))

    def coarse(self, name: str) -> list[Row]:
        totals = self._totals[name]
        self._fetch(path_of(self._summary, ""), ".periods")
        if (
            name != "window"
            and totals.timeline
            and (self._format > 1 or path_of(self._summary, "periods").exists())
        ):
            try:
                if rows := [
                    row
                    for each in histories(self._summary, self._format)
                    if each.name == name
                    for row in each.coarse()
                ]:
                    return rows
            except (OSError, ValueError) as error:
                if self._finished:
                    row_files.warn(path_of(self._summary, "periods"), getattr(error, "strerror", error))
        # The summary has the longest of every few steps, which is all that format 1 kept.
        count, longest = sum(totals.buckets), [time for _, time in totals.timeline]
        size = 1 << max((count - 1) // max(len(longest), 1), 0).bit_length()
        sizes = [max(min(size, count - at * size), 1) for at in range(len(longest))]
        scale = totals.histogram_sum_ns / max(sum(a * b for a, b in zip(sizes, longest, strict=True)), 1)
        return [
            Row(
                number,
                name,
                0,
                round(scale * steps * time),
                steps=steps,
                last=number + steps - 1,
                longest_ns=time,
            )
            for (number, time), steps in zip(totals.timeline, sizes, strict=True)
        ]

    def _texts(self, kind: str) -> Iterator[_Text]:
        self._fetch(path_of(self._summary, ""), f".{kind}")
        for file in numbered(self._summary, kind).values():
            if text := row_files.read(file, self._finished):
                yield file, text

    def _step_texts(self) -> list[_Text]:
        """A damaged line counts as a step, so that no coarse row replaces the sound rows around it."""
        texts = list(self._texts("rows"))
        if texts:
            texts[0] = texts[0][0], self._with_final_outcomes(texts[0][1])
        steps = sum(each.steps for each in self._totals.values())
        if (found := sum(text.count(b"\n") for _, text in texts)) >= steps:
            return texts
        all_files = self._summary.with_suffix("").with_suffix(".*.rows")
        # The oldest files are deleted to make room, and then only the first that is left needs filling.
        if min(numbered(self._summary, "rows"), default=0) > 0 and len(texts) > 1:
            first, added = self._filled(texts[:1], is_all=False)
            if found + added >= steps:
                return [(texts[0][0], first), *texts[1:]]
        elif self._finished and self._format > 1 and 0 in (numbered(self._summary, "rows") or [0]):
            row_files.warn(all_files, f"{steps - found:,} steps lack a row of their own")
        return [(texts[0][0] if len(texts) == 1 else all_files, self._filled(texts, is_all=True)[0])]

    def _with_final_outcomes(self, text: bytes) -> bytes:
        """An early step's row is written before the step can be judged. The summary has its outcome."""
        rejudged = ((name, *step) for name, totals in self._totals.items() for step in totals.rejudged)
        for name, number, outcome in itertools.islice(rejudged, _MAX_REJUDGED):
            start = text.find(b'{"number":%d,"name":%s,' % (number, _ENCODER.encode(name)))
            if start >= 0:
                line = text[start : text.find(b"\n", start)]
                judged = line.replace(b'"outcome":""', b'"outcome":' + _ENCODER.encode(outcome), 1)
                text = text.replace(line, judged, 1)
        return text

    def _filled(self, texts: list[_Text], is_all: bool) -> tuple[bytes, int]:
        """A coarse row replaces the rows of its steps, unless they are all there. Also the steps gained."""
        lines = [line for file, text in texts for line in row_files.sound_lines(text, _Key, file)]
        until = math.inf if is_all or not lines else lines[-1][0].end_unix_ns
        added = -len(lines)
        for name, totals in self._totals.items():
            rows = self.coarse(name)
            ends = [row.end_unix_ns or row.last_number for row in rows]
            is_timed = bool(rows and rows[0].end_unix_ns)
            places = [
                bisect.bisect_left(ends, key.end_unix_ns if is_timed else key.number)
                if key.name == name and key.outcome not in UNTIMED
                else -1
                for key, _ in lines
            ]
            counts = Counter(places)
            used = {
                at: row for at, row in enumerate(rows) if counts[at] < row.steps and row.end_unix_ns <= until
            }
            lines = [each for each, at in zip(lines, places, strict=True) if at not in used]
            more = list(used.values())
            has_start_up = any(key.name == name and key.outcome == "start_up" for key, _ in lines)
            if self._format > 1 and not has_start_up and (time := sum(totals.start_up_ns.values())):
                more.insert(
                    0,
                    Row(rows[0].number - 1 if rows else 0, name, 0, time, "start_up", (), totals.start_up_ns),
                )
            lines = [
                (_Key(name, row.number, row.end_unix_ns), _ENCODER.encode_lines([row])) for row in more
            ] + lines
            added += sum(row.steps - 1 for row in more)
        lines.sort(key=lambda each: each[0].end_unix_ns)
        return b"".join(line for _, line in lines), added + len(lines)


def _as_json(texts: Iterable[_Text], kind: type, is_checked: bool) -> Iterator[bytes]:
    for file, text in texts:
        if is_checked:
            yield from (line for _, line in row_files.sound_lines(text, kind, file))
        else:
            yield text
