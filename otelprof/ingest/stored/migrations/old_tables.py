"""The files beside a summary of formats 1 to 3, as today's tables.

Format 1 has none. Format 2 has rows, and coarse rows in `.periods`. Format 3 adds ops, and in `.sampled` some
single steps from all over the run.
"""

import functools
import gzip
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, structs

from otelprof.ingest import bounded
from otelprof.ingest.stored import row_files
from otelprof.ingest.stored.migrations import totals
from otelprof.ingest.stored.table_files import Fetch, StoredTables, path_of
from otelprof.tables import encoding
from otelprof.tables.collectives import Sums
from otelprof.tables.memory import Kept
from otelprof.tables.process import Process, UnplacedTables
from otelprof.tables.rollup import Ranges, Rollup
from otelprof.tables.rows import USUAL, OpRow, RecordedStep, Row, grouped, total, without_pauses
from otelprof.tables.site import NO_SITE, Site

# A longer run's rollup is made from its coarse rows, because reading all its rows would take seconds.
_MOST_ROWS_TO_ROLL_UP = 20_000
# Each costs a search of the rows. A process judged only its first few steps again.
_MOST_JUDGED_AGAIN = 256
_MAX_BYTES = 256 * 2**20
_Content = TypeVar("_Content")


def site_from_text(kind: type, value: Any) -> Site:
    """A site was text, as in `/job/model.py:12 in Block.forward`."""
    if not isinstance(value, str):
        raise TypeError("a site is text")
    return _parsed(value)


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Site:
    place, _, function = text.rpartition(" in ")
    file, _, line = place.rpartition(":")
    if line.isdecimal() and len(line) < 10:
        return Site(file, int(line), function)
    return Site(place, 0, function) if text else NO_SITE


class _Row(Row):
    kept_bytes: dict[Site, int] = {}

    def as_row(self) -> Row:
        self.kept = next((Kept(site, size) for site, size in self.kept_bytes.items()), None)
        if self.last is not None:
            self.typical_own_ns = self.typical_ns
            self.typical_ns += self.waited_ns / max(self.steps, 1)
        return Row(*structs.astuple(self)[: len(Row.__struct_fields__)])


class _OpRow(OpRow):
    # The step's time in the op's phase.
    phase_ns: int = 0


class _History(Struct):
    """Format 3's coarse rows of one name."""

    name: str
    rows: list[_Row] = []
    open: list[_Row] = []


class _Sample(Struct, array_like=True):
    number: int
    own_ns: int
    waiting_ns: int
    host_ns: int = 0
    gc_ns: int = 0
    data_ns: int = 0
    size: int = 0
    collectives: list[Sums] = []


class _Sampled(Struct):
    samples: list[_Sample] = []


class OldTables(StoredTables):
    _decode_site = staticmethod(site_from_text)

    def __init__(
        self, summary: Path, process: Process, fetch: Fetch, format: int, old: totals.Summary
    ) -> None:
        super().__init__(summary, process, fetch)
        self._format, self._totals, self._facts = format, old.steps, process.steps
        self.has_device_time = format >= 3
        self._outcomes = {
            (name, number): outcome for name, steps in old.steps.items() for number, outcome in steps.rejudged
        }

    def single_steps(self, name: str) -> list[Row]:
        rows = super().single_steps(name)
        if self._format < 3 or self._has_own_rollup:
            return rows
        sampled = self._load("sampled", dict[str, _Sampled]) or {}
        return [_row_of_sample(name, sample) for sample in sampled.get(name, _Sampled()).samples] or rows

    def _end_of_rows_judged_again(self, text: bytes) -> int:
        """The summary has their outcomes."""
        end = 0
        for name, number in itertools.islice(self._outcomes, _MOST_JUDGED_AGAIN):
            if (start := text.find(b'{"number":%d,"name":%s,' % (number, msgspec.json.encode(name)))) >= 0:
                end = max(end, text.find(b"\n", start) + 1)
        return end

    def _decode_rows(self, text: bytes, file: Path) -> list[Row]:
        rows = [row.as_row() for row in row_files.decode(text, _Row, file, site_from_text)]
        for row in rows:
            row.outcome = self._outcomes.get((row.name, row.number), row.outcome)
        return rows

    def _warn_of_lost_rows(self, count: int) -> None:
        if self._format > 1:
            super()._warn_of_lost_rows(count)

    @functools.cached_property
    def _has_own_rollup(self) -> bool:
        """Whether the rollup is made from the steps' own rows."""
        steps = sum(each.steps for each in self._totals.values())
        return steps <= _MOST_ROWS_TO_ROLL_UP and sum(row.steps for row in self._first_rows) >= steps

    @functools.cached_property
    def _first_rows(self) -> list[Row]:
        return self._stored_rows()

    def rollup(self) -> Rollup:
        rollup = Rollup()
        if self._has_own_rollup:
            rollup.add(self._first_rows)
            return rollup
        periods = grouped(self._periods(), lambda row: row.name)
        rollup.add(row for row in self._overall if row.outcome == "start_up")
        for name, steps in self._totals.items():
            coarse = periods.get(name) or _rows_of_timeline(name, steps)
            # The coarse rows were written once a minute.
            until = max((row.end_unix_ns for row in coarse), default=0)
            later = (row for row in self.recent(name) if 0 < until < row.end_unix_ns)
            rollup.add([*coarse, *later])
        return rollup

    def _stored_ranges(self) -> list[Ranges]:
        return []

    def _periods(self) -> list[Row]:
        if self._format == 1 and not self._file("periods").exists():
            return []
        if self._format == 3:
            histories = self._load("periods", list[_History]) or []
            return [row.as_row() for history in histories for row in (*history.rows, *history.open)]
        try:
            by_name = self._load("periods", list[Any]) or []
            return [
                _row_of_period(each["name"], period)
                for each in by_name
                for period in each["whole"]["periods"]
            ]
        except (AttributeError, KeyError, TypeError, msgspec.ValidationError):
            row_files.warn(path_of(self._summary, "periods"), "it is damaged")
            return []

    def _load(self, kind: str, shape: type[_Content]) -> _Content | None:
        file = self._file(kind)
        try:
            return msgspec.json.decode(
                bounded.read_whole(file, _MAX_BYTES), type=shape, dec_hook=site_from_text
            )
        except (OSError, bounded.TooLarge) as error:
            cause = getattr(error, "strerror", None) or error
        except (ValueError, msgspec.DecodeError, RecursionError):
            cause = "it is damaged"
        if self._is_finished:
            row_files.warn(file, cause)
        return None

    @functools.cached_property
    def _recorded_steps(self) -> list[RecordedStep]:
        rollup, own_rows = Rollup(), {(row.name, row.number): row for row in self.all_recent()}
        ops = (
            row
            for file in self._files("ops")[-2:]
            for row in self._read(file, _OpRow, _MOST_ROWS_TO_ROLL_UP * 3)
        )
        for (name, number), rows in grouped(ops, lambda row: (row.name, row.number)).items():
            if name in self._facts:
                rollup.add_recorded(self._recorded_step(own_rows.get((name, number)), rows))
        return rollup.recorded()

    def _recorded_step(self, row: Row | None, ops: list[_OpRow]) -> RecordedStep:
        name, number, unplaced = ops[0].name, ops[0].number, self._facts[ops[0].name].unplaced
        outcome = self._outcomes.get((name, number), ops[0].outcome)
        # The overall rows have their kinds from counts, which need not match the numbers in a step's own row.
        commonest = [kind for kind, _ in Counter(each.kind for each in self.recent(name)).most_common(1)]
        main = next((each for each in self._overall if (each.name, each.outcome) == (name, USUAL)), None)
        if row is None:
            phases = {op.phase: op.phase_ns for op in ops}
            row = Row(number, name, 0, sum(without_pauses(phases).values()), outcome, phases_ns=phases)
        if main and (not row.end_unix_ns or row.kind in commonest):
            row = structs.replace(row, kind=main.kind)
        return RecordedStep(
            row,
            is_deep=True,
            has_kernels=any(op.device_ns for op in ops),
            flops=round(unplaced.flops_per_step),
            modules={
                path: (each.class_name, each.activation_bytes) for path, each in unplaced.modules.items()
            },
            pieces=[
                gzip.compress(
                    encoding.ENCODER.encode_lines([*ops, *_outside_ops(ops, unplaced)]), compresslevel=1
                )
            ],
        )


def _outside_ops(ops: list[_OpRow], unplaced: UnplacedTables) -> Iterator[OpRow]:
    """Each module's time outside its ops. Only the summary has it, as a part of the module's self time."""
    in_ops = total({op.module: op.host_ns} for op in ops)
    phases = total({op.phase: op.host_ns} for op in ops if op.module and op.phase != "backward")
    for path, module in unplaced.modules.items():
        if (time := round(module.host_ns) - in_ops.get(path, 0)) > 0:
            phase = next(iter(phases), "forward")
            yield OpRow(ops[0].name, ops[0].number, module=path, phase=phase, host_ns=time)


def _row_of_period(name: str, period: dict[str, Any]) -> Row:
    """Format 2's coarse row."""
    fields = period | {
        "number": period["first"],
        "name": name,
        "time_ns": sum(without_pauses(period["phases_ns"]).values()),
        "elements": round(period["elements"]),
        "lines": [[site, "", "", "other", False, time] for site, time in period["sites_ns"].items()],
        "counts": {"ops": period["recorded"]},
    }
    return msgspec.convert(fields, _Row, dec_hook=site_from_text).as_row()


def _row_of_sample(name: str, sample: _Sample) -> Row:
    time = sample.own_ns + sample.waiting_ns
    phases = {"collective": sample.waiting_ns, "gc": sample.gc_ns, "data": sample.data_ns}
    return Row(
        sample.number,
        name,
        0,
        time,
        phases_ns=phases | {"other": time - sum(phases.values())},
        waits_ns={"core": sample.host_ns * time // max(sample.own_ns, 1)},
        elements=sample.size,
        collectives=sample.collectives,
    )


def _rows_of_timeline(name: str, steps: totals.Steps) -> list[Row]:
    """The summary has the longest of every few steps, which is all that format 1 kept."""
    count, longest = sum(steps.buckets), [time for _, time in steps.timeline]
    size = 1 << max((count - 1) // max(len(longest), 1), 0).bit_length()
    sizes = [max(min(size, count - at * size), 1) for at in range(len(longest))]
    scale = steps.histogram_sum_ns / max(sum(a * b for a, b in zip(sizes, longest, strict=True)), 1)
    return [
        Row(number, name, 0, round(scale * size * time), steps=size, last=number + size - 1, longest_ns=time)
        for (number, time), size in zip(steps.timeline, sizes, strict=True)
    ]
