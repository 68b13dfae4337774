"""A process's rows."""

import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path

from otelprof.tables import encoding
from otelprof.tables.rollup import Numbering, Ranges, Rollup
from otelprof.tables.rows import OpRow, RecordedStep, Row


class Tables:
    """Tables in memory. `ingest` has others, which read files when they are asked."""

    def __init__(
        self, ranges: Sequence[Ranges] = (), recent: Sequence[Row] = (), recorded: Sequence[RecordedStep] = ()
    ) -> None:
        self._ranges = {each.name: each for each in ranges}
        self._recent, self._recorded = list(recent), list(recorded)

    @staticmethod
    def of(rollup: Rollup) -> "Tables":
        """A copy of what the rollup holds now."""
        return Tables(rollup.ranges(), list(rollup.recent), rollup.recorded())

    def all_ranges(self) -> dict[str, Ranges]:
        """The rollup, by the steps' name."""
        return self._ranges

    def all_recent(self) -> list[Row]:
        """The latest rows, unmerged and oldest first."""
        return self._recent

    def all_recorded(self) -> list[RecordedStep]:
        """The latest steps whose ops were recorded, oldest first."""
        return self._recorded

    def ops_of(self, step: RecordedStep) -> Iterator[OpRow]:
        for piece in step.pieces:
            yield from encoding.decoder(OpRow).decode_lines(gzip.decompress(piece))

    def steps(self) -> Iterator[Row]:
        """Each step once, oldest first. Coarse rows stand in for those whose own are gone."""
        rows = (row for ranges in self.all_ranges().values() for row in ranges.rows)
        return iter(sorted(rows, key=lambda row: row.end_unix_ns))

    def ops(self) -> Iterator[OpRow]:
        """Of all the deep steps that are kept."""
        return (row for step in self.all_recorded() if step.is_deep for row in self.ops_of(step) if row.op)

    def trace_files(self) -> list[Path]:
        """Oldest first."""
        return []

    def ranges(self, name: str) -> Ranges:
        return self.all_ranges().get(name) or Ranges(name, 0)

    def timeline(self, name: str) -> list[Row]:
        """The timed steps of this name, as one row for each of at most 256 ranges of one width."""
        ranges = self.ranges(name)
        return ranges.evenly(row for row in ranges.rows if row.is_timed)

    def single_steps(self, name: str) -> list[Row]:
        """Timed steps from all over the run. Most are the same on every rank."""
        return [row for row in self.ranges(name).rows if row.last is None and row.steps and row.is_timed]

    def recent(self, name: str) -> list[Row]:
        """The latest timed steps of this name."""
        rows = (row for row in self.all_recent() if row.name == name and row.is_timed and row.steps)
        return list(map(Numbering().placed, rows))

    def recorded(self, name: str) -> list[RecordedStep]:
        return [step for step in self.all_recorded() if step.row.name == name]
