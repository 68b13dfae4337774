"""Intersects and measures sets of rows of the account."""

from collections.abc import Iterator
from typing import TypeVar

from otelprof.analysis.claims.candidate import Selection
from otelprof.tables.process import Process
from otelprof.tables.rows import Row

_Value = TypeVar("_Value")


def intersection(one: Selection, other: Selection) -> Selection | None:
    """`None` if they have no row in common, or take different parts of those rows."""
    ranks, phases = _common(one.ranks, other.ranks), _common(one.phases, other.phases)
    shorter, longer = sorted((one.part, other.part), key=len)
    bounds = [steps for steps in (one.steps, other.steps) if steps]
    steps = (max(first for first, _ in bounds), min(last for _, last in bounds)) if bounds else None
    are_apart = (
        (one.name and other.name and one.name != other.name)
        or (None not in (one.outcome, other.outcome) and one.outcome != other.outcome)
        or (one.function and other.function and one.function != other.function)
        or (steps and steps[0] > steps[1])
        or longer[: len(shorter)] != shorter
    )
    if are_apart or ranks is None or phases is None:
        return None
    return Selection(
        ranks=ranks,
        name=one.name or other.name,
        steps=steps,
        outcome=other.outcome if one.outcome is None else one.outcome,
        phases=phases,
        function=one.function or other.function,
        part=longer,
    )


def _common(one: tuple[_Value, ...], other: tuple[_Value, ...]) -> tuple[_Value, ...] | None:
    if not (one and other):
        return one or other
    members = set(other)
    return tuple(value for value in one if value in members) or None


def narrowness(rows: Selection) -> tuple[bool, bool, bool, int, bool, bool]:
    """Orders selections by what they pin down, from the top of the account to its bottom."""
    is_unusual = bool(rows.outcome)
    return (
        bool(rows.ranks),
        bool(rows.steps),
        is_unusual,
        len(rows.part),
        bool(rows.function),
        bool(rows.phases),
    )


def time_in(rows: Selection, process: Process) -> float:
    """The time of those rows in this process. That of a function is what stack samples found there."""
    time = 0.0
    for row, share in _rows_in(rows, process):
        if rows.function:
            lines = (line for line in row.lines if not rows.phases or line.phase in rows.phases)
            own = (line for line in lines if not line.thread and line.site.whole_function is rows.function)
            time += share * sum(line.time_ns for line in own)
        elif rows.phases:
            time += share * sum(row.phases_ns.get(phase, 0) for phase in rows.phases)
        else:
            time += share * row.wall_ns
    return time


def _rows_in(rows: Selection, process: Process) -> Iterator[tuple[Row, float]]:
    """Each with the share of its steps that is selected."""
    if rows.steps:
        every = [row for ranges in process.tables.all_ranges().values() for row in ranges.rows]
    else:
        every = process.overall
    for row in every:
        if (
            row.outcome == "start_up"
            or rows.name not in ("", row.name)
            or rows.outcome not in (None, row.outcome)
        ):
            continue
        first, last = rows.steps or (row.number, row.last_number)
        within = min(last, row.last_number) - max(first, row.number) + 1
        if within > 0:
            yield row, within / (row.last_number - row.number + 1)
