"""The files that hold a process's tables, beside its summary.

Each is lines of JSON in gzip members. Rows and ops are appended to numbered files, of which the oldest are
deleted. The rollup and its recorded steps are small, and are rewritten.
"""

import bisect
import functools
import glob
import gzip
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from otelprof.ingest.stored import row_files
from otelprof.tables import SUMMARY_SUFFIX, encoding
from otelprof.tables.process import Process
from otelprof.tables.rollup import RECENT_ROWS, Ranges, Rollup
from otelprof.tables.rows import USUAL, OpRow, RecordedStep, Row, grouped
from otelprof.tables.step_tables import Tables

# Makes sure that the files whose paths begin and end so are there.
Fetch = Callable[[Path, str], None]
_Row = TypeVar("_Row")
_BEFORE_A_RECORDED_STEP = re.compile(rb'^(?=\{"row":)', re.MULTILINE)
# A rollup keeps no more, for all names together.
_MAX_RECORDED_STEPS = 256


def no_fetch(start: Path, suffix: str) -> None:
    """For a local folder."""


def path_of(summary: Path, kind: str, number: int | None = None) -> Path:
    """`kind` is `rows` or `ops`, which are numbered, or else `rollup` or `recorded`."""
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
        path_of(summary, "recorded"),
        path_of(summary, "rollup"),
    ]


def as_stored(lines: Iterable[object]) -> bytes:
    return gzip.compress(encoding.ENCODER.encode_lines(lines), compresslevel=4)


def recorded_as_stored(steps: Iterable[RecordedStep]) -> bytes:
    """Each step has a line of its own, which its op rows follow."""
    return b"".join(as_stored([structs.replace(step, pieces=[])]) + b"".join(step.pieces) for step in steps)


class StoredTables(Tables):
    # Whether rows have `device_ns`. Otherwise its 0 means that it is unknown.
    has_device_time = True

    def __init__(self, summary: Path, process: Process, fetch: Fetch = no_fetch) -> None:
        self._summary, self._fetch = summary, fetch
        self._overall, self._is_finished = process.overall, process.finished

    def all_ranges(self) -> dict[str, Ranges]:
        return self._rolled_up

    def all_recent(self) -> list[Row]:
        return self._latest_rows

    def all_recorded(self) -> list[RecordedStep]:
        return self._recorded_steps

    def ops_of(self, step: RecordedStep) -> Iterator[OpRow]:
        text, file = gzip.decompress(b"".join(step.pieces)), path_of(self._summary, "recorded")
        rows = row_files.decode(text, OpRow, file, encoding.site_from_json)
        # The ops of a step whose own line is damaged follow those of the step before.
        return (row for row in rows if (row.name, row.number) == (step.row.name, step.row.number))

    def ops(self) -> Iterator[OpRow]:
        return (row for file in self._files("ops") for row in self._read(file, OpRow) if row.op)

    def steps(self) -> Iterator[Row]:
        decoded: list[Row] = []
        lines = 0
        for file, text in self._row_texts():
            decoded += self._decode_rows(text, file)
            lines += text.count(b"\n")
        rows = _with_final_outcomes(decoded)
        # A damaged line counts as a step, so that no coarse row replaces the sound rows around it.
        lacking = _count(self._overall) - _count(rows) - (lines - len(decoded))
        if lacking <= 0:
            return iter(rows)
        if self._is_finished and not self._has_deleted_files():
            self._warn_of_lost_rows(lacking)
        return iter(self._with_coarse_rows(rows))

    def steps_as_json(self) -> tuple[list[Row], list[bytes]]:
        """`steps`, split into the first rows, and the rest as the lines of JSON that were stored.

        The lines are not checked, and their sites may be in any form. Decoding them would take several times
        as long as a query does.
        """
        files, texts = [], []
        for file, text in self._row_texts():
            files.append(file)
            texts.append(text)
        ends = [self._end_of_rows_judged_again(text) for text in texts]
        has_deleted_files = self._has_deleted_files()
        if has_deleted_files:
            # The first rows that are left share a coarse row with some that are gone.
            width = max((ranges.width for ranges in self.all_ranges().values()), default=1)
            ends[0] = max(ends[0], _end_of_lines(texts[0], 2 * width))
        rows: list[Row] = []
        for at, file in enumerate(files):
            end = len(texts[at]) if any(ends[at + 1 :]) else ends[at]
            if end:
                rows += self._decode_rows(texts[at][:end], file)
                texts[at] = texts[at][end:]
        rows = _with_final_outcomes(rows)
        if has_deleted_files and rows:
            rows = self._with_coarse_rows(rows, until_unix_ns=rows[-1].end_unix_ns)
        # A continuation row is no step.
        in_texts = sum(text.count(b"\n") - text.count(b'"steps":0') for text in texts)
        if _count(rows) + in_texts < _count(self._overall):
            return list(self.steps()), []
        return rows, texts

    def trace_files(self) -> list[Path]:
        """Every start of otelprof in one process writes to the same ones."""
        stem = re.sub(r"\.\d+$", "", self._summary.name.removesuffix(SUMMARY_SUFFIX))
        self._fetch(self._summary.with_name(f"{stem}-"), ".jsonl")
        return sorted(self._summary.parent.glob(f"{glob.escape(stem)}-[0-9]*.jsonl"))

    def rollup(self) -> Rollup:
        """The stored one, with the rows that were appended after it was written."""
        stored = self._stored_ranges()
        rollup, rolled_up = Rollup(stored), [row for ranges in stored for row in ranges.rows]
        if _count(rolled_up) < _count(self._overall) or not self._is_finished:
            until = max((row.end_unix_ns for row in rolled_up), default=-1)
            rows = self._stored_rows(after_unix_ns=until)
            rollup.add(row for row in rows if row.end_unix_ns > until or row.replaces)
        # Where every file of a name's rows is lost, the sums in the summary are all that is left.
        names = {ranges.name for ranges in rollup.ranges()}
        rollup.add(row for row in self._overall if row.name not in names)
        return rollup

    @functools.cached_property
    def _rolled_up(self) -> dict[str, Ranges]:
        stored = self._stored_ranges()
        steps = _count([row for ranges in stored for row in ranges.rows])
        is_whole = self._is_finished and steps == _count(self._overall)
        return {ranges.name: ranges for ranges in (stored if is_whole else self.rollup().ranges())}

    @functools.cached_property
    def _latest_rows(self) -> list[Row]:
        # Twice as many make up for those that replace others.
        return _with_final_outcomes(self._stored_rows(most=2 * RECENT_ROWS))[-RECENT_ROWS:]

    @functools.cached_property
    def _recorded_steps(self) -> list[RecordedStep]:
        if not (file := self._file("recorded")).exists():
            return []
        stray, *texts = _BEFORE_A_RECORDED_STEP.split(self._text(file), _MAX_RECORDED_STEPS)
        if stray:
            row_files.warn(file, "some ops in it belong to no step")
        steps = []
        for text in texts:
            head, _, ops = text.partition(b"\n")
            for step in row_files.decode(head, RecordedStep, file, encoding.site_from_json):
                steps.append(structs.replace(step, pieces=[gzip.compress(ops, compresslevel=1)]))
        return steps

    def _stored_ranges(self) -> list[Ranges]:
        file = self._file("rollup")
        if not (file.exists() or (self._is_finished and self._overall)):
            return []
        ranges = self._read(file, Ranges)
        if self._is_finished and self._overall and not ranges:
            row_files.warn(file, "it is empty")
        return ranges

    def _stored_rows(self, most: int | None = None, after_unix_ns: int = -1) -> list[Row]:
        """The last so many, or all. Files whose rows all ended by that time may be left out."""
        rows: list[Row] = []
        for file in reversed(self._files("rows")):
            rows = self._decode_rows(self._text(file, most), file) + rows
            if (most and len(rows) >= most) or (rows and 0 <= rows[0].end_unix_ns <= after_unix_ns):
                break
        return rows

    def _with_coarse_rows(self, rows: list[Row], until_unix_ns: float = math.inf) -> list[Row]:
        by_name = grouped(rows, lambda row: row.name)
        for name, ranges in self.all_ranges().items():
            by_name[name] = _filled(by_name[name], ranges, until_unix_ns)
        return sorted((row for own in by_name.values() for row in own), key=lambda row: row.end_unix_ns)

    def _has_deleted_files(self) -> bool:
        """The oldest files are deleted to make room, and that is no loss."""
        return min(numbered(self._summary, "rows"), default=0) > 0

    def _end_of_rows_judged_again(self, text: bytes) -> int:
        """The lines after this offset need no change."""
        last = text.rfind(b'"replaces"')
        return text.find(b"\n", last) + 1 if last >= 0 else 0

    def _row_texts(self) -> Iterator[tuple[Path, bytes]]:
        return ((file, self._text(file)) for file in self._files("rows"))

    def _decode_rows(self, text: bytes, file: Path) -> list[Row]:
        return row_files.decode(text, Row, file, self._decode_site)

    def _read(self, file: Path, kind: type[_Row], most: int | None = None) -> list[_Row]:
        return row_files.decode(self._text(file, most), kind, file, self._decode_site)

    def _text(self, file: Path, most: int | None = None) -> bytes:
        """The last so many lines, or all."""
        text = row_files.read(file, self._is_finished)
        if most:
            return b"\n".join(text.rsplit(b"\n", most + 1)[-most - 1 :])
        return text

    _decode_site = staticmethod(encoding.site_from_json)

    def _warn_of_lost_rows(self, count: int) -> None:
        files = path_of(self._summary, "*.rows")
        row_files.warn(files, f"{count:,} steps lack a row of their own")

    def _file(self, kind: str) -> Path:
        self._fetch(path_of(self._summary, ""), f".{kind}")
        return path_of(self._summary, kind)

    def _files(self, kind: str) -> list[Path]:
        self._fetch(path_of(self._summary, ""), f".{kind}")
        return list(numbered(self._summary, kind).values())


def _count(rows: list[Row]) -> int:
    return sum(row.steps for row in rows)


def _step_of(row: Row) -> tuple[str, int, int]:
    return row.name, row.number, row.end_unix_ns


def _with_final_outcomes(rows: list[Row]) -> list[Row]:
    """The row of a step that was judged again takes the place of its earlier one."""
    final = {_step_of(row): structs.replace(row, replaces=False) for row in rows if row.replaces}
    if not final:
        return rows
    return [final.get(_step_of(row), row) for row in rows if not row.replaces]


def _end_of_lines(text: bytes, count: int) -> int:
    """The offset after the first so many lines."""
    return sum(map(len, itertools.islice(io.BytesIO(text), min(count, len(text)))))


def _sort_of(row: Row) -> str:
    """Timed steps share a coarse row whatever their outcomes. The others keep theirs."""
    return USUAL if row.is_timed else row.outcome


def _filled(rows: list[Row], ranges: Ranges, until_unix_ns: float) -> list[Row]:
    """A coarse row that ended by that time replaces the rows of its steps, unless they are all there."""
    own_by_sort = grouped(rows, _sort_of)
    filled: list[Row] = []
    for sort, rolled_up in grouped(ranges.rows, _sort_of).items():
        coarse, own = ranges.evenly(rolled_up), own_by_sort.pop(sort, [])
        if any(row.offset for row in coarse):
            # Numbers repeat, so only the times tell which coarse row holds a step.
            ends = [row.end_unix_ns for row in coarse]
            places = [bisect.bisect_left(ends, row.end_unix_ns) for row in own]
        else:
            firsts = [row.number for row in coarse]
            places = [bisect.bisect_right(firsts, row.number) - 1 for row in own]
        counts: Counter[int] = Counter()
        for place, row in zip(places, own, strict=True):
            counts[place] += row.steps
        lacking = {
            place: row
            for place, row in enumerate(coarse)
            if counts[place] < row.steps and row.end_unix_ns <= until_unix_ns
        }
        filled += lacking.values()
        filled += (row for place, row in zip(places, own, strict=True) if place not in lacking)
    return filled + [row for own in own_by_sort.values() for row in own]
