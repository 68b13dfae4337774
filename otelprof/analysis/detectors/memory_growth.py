"""`memory_growth`: the host's or a device's memory grows, and shows no sign of levelling off."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors import leaks, segmentation
from otelprof.analysis.wording import duration, format_bytes
from otelprof.tables.process import Process
from otelprof.tables.rows import Row

_LEAST_BYTES = 48 * 2**20
# An allocator goes on growing for as long as it meets new sizes, so a job with many must grow by more.
_MANY_SIZES, _WITH_MANY_SIZES = 16, 4
_LEAST_STEPS = 40
_LEAST_LEVELS = 4
# Memory rests at a level that lasts this many times as long as most.
_LONG_LEVEL = 3
# A growth must span this part of the series. Less would be a part of any fluctuation.
_LEAST_SPAN = 1 / 8
_RECENT_STRIDE = 8
# The gaps in malloc's heap grow for hundreds of steps, to several times what one step allocates and frees.
_GAPS_PER_TEMPORARY_BYTE = 16
# A growth is reported whatever its cause once it is this part of what is left.
_NOTABLE_SHARE = 0.1
_YEAR_NS = 365 * 86400 * 10**9


class _Point(NamedTuple):
    # See `Row.position`.
    position: int
    number: int
    unix_ns: int
    bytes: float


class _Growth(NamedTuple):
    onset: _Point
    # The rate is that between these two.
    early: _Point
    late: _Point


def find(process: Process) -> Iterator[Candidate]:
    for name in process.steps:
        if name == "window" or not (rows := process.tables.timeline(name)):
            continue
        recent = process.tables.recent(name)
        has_many_sizes = len({row.elements for row in recent}) > _MANY_SIZES
        least = _LEAST_BYTES * _WITH_MANY_SIZES if has_many_sizes else _LEAST_BYTES
        for where, size in _SIZES.items():
            points = _points(rows, size)
            growth = _steady_growth(points, points, least)
            # The rows of a long run are long, and a leak that sets in late shows sooner in the recent steps.
            if growth is None and rows[len(rows) // 2].steps > _RECENT_STRIDE:
                growth = _steady_growth(_points(recent[::_RECENT_STRIDE], size), points, least)
            if growth and (found := _describe(where, growth, rows, process)):
                yield found


_SIZES: dict[str, Callable[[Row], int]] = {
    "Host": lambda row: row.host_bytes,
    "Device": lambda row: row.device_bytes,
}


def _points(rows: Sequence[Row], size: Callable[[Row], int]) -> list[_Point]:
    return [_Point(row.position, row.number, row.end_unix_ns, size(row)) for row in rows if size(row)]


def _steady_growth(points: list[_Point], whole_run: list[_Point], least: int) -> _Growth | None:
    """The longest end of the series in which memory climbs from level to level, as fast late as early."""
    sizes = [point.bytes for point in points]
    if not sizes or max(sizes) - min(sizes) < least:
        return None
    levels = segmentation.segments(sizes)
    # A job may free it all as it ends.
    while len(levels) > 1 and levels[-1].median < levels[-2].median and levels[-1].start > 0.9 * len(points):
        levels.pop()
    middles = [points[(each.start + each.stop - 1) // 2]._replace(bytes=each.median) for each in levels]
    for first in range(len(levels) - _LEAST_LEVELS + 1):
        lengths = [level.stop - level.start for level in levels[first:]]
        # A long level comes before the growth, which then begins within its last points.
        if lengths[0] > _LONG_LEVEL * statistics.median(lengths):
            continue
        start = levels[first].start
        while first and start > levels[first].start - lengths[0] > 0 and sizes[start - 1] < sizes[start]:
            start -= 1
        onset, end, climb = points[start], points[levels[-1].stop - 1], middles[first:]
        span = end.position - onset.position
        if span < max(_LEAST_STEPS, _LEAST_SPAN * (points[-1].position - points[0].position)):
            return None
        # Memory that fills and empties, as a shuffle buffer does, has been this high before.
        is_new = all(point.bytes < climb[-1].bytes for point in whole_run if point.unix_ns < onset.unix_ns)
        if is_new and climb[-1].bytes - climb[0].bytes >= least and _is_steady(climb, onset, end):
            return _Growth(onset, climb[0], climb[-1])
    return None


def _is_steady(climb: list[_Point], onset: _Point, end: _Point) -> bool:
    """An allocator that warms up grows in a few jumps, and by less and less."""
    grown, span = climb[-1].bytes - climb[0].bytes, end.position - onset.position
    largest_jump = max(later.bytes - earlier.bytes for earlier, later in itertools.pairwise(climb))
    rests_at_an_end = (
        2 * max(climb[0].position - onset.position, end.position - climb[-1].position) > span / 3
    )
    edges = [
        _size_at(climb, climb[0].position + (climb[-1].position - climb[0].position) * third / 3)
        for third in range(4)
    ]
    rises = [later - earlier for earlier, later in itertools.pairwise(edges)]
    is_even = min(rises) > grown / 6 and rises[-1] > 0.6 * rises[0]
    return is_even and largest_jump < grown / 2 and not rests_at_an_end


def _size_at(climb: list[_Point], position: float) -> float:
    for earlier, later in itertools.pairwise(climb):
        if position <= later.position:
            share = (position - earlier.position) / max(later.position - earlier.position, 1)
            return earlier.bytes + share * (later.bytes - earlier.bytes)
    return climb[-1].bytes


def _free_bytes(on_host: bool, last: Row, process: Process) -> float | None:
    if on_host:
        free = process.free_host_bytes
        return None if free is None else free / max(process.ranks_on_host, 1)
    capacity = max((device.capacity_bytes for device in process.device_memory.values()), default=0)
    return capacity - last.device_bytes if capacity else None


def _gathers_its_own_data(process: Process) -> bool:
    """An agent has no loader, and runs a model without gradients to act or to make its targets."""
    rows = process.working_rows
    trains = any(row.backward_passes for row in rows)
    return trains and any(row.no_grad_passes for row in rows) and not process.has_phase("data")


def _temporary_host_bytes(process: Process, name: str) -> int:
    """How far the host's tensors rise and fall within a recorded step."""
    curves = (peak.curve for peak in process.steps[name].peaks if peak.device == "cpu")
    sizes = [sum(point.bytes) for curve in curves for point in curve]
    return max(sizes) - min(sizes) if sizes else 0


def _may_be_harmless(
    cause: leaks.Cause, on_host: bool, grown: float, free: float | None, last: Row, process: Process
) -> bool:
    """Whether the growth is of a kind that ends by itself, and is not yet a danger."""
    room = math.inf if free is None else free
    if cause.is_filling:
        return grown < room or last.mapped_bytes - last.resident_bytes < room
    if cause.may_be_buffer and _gathers_its_own_data(process):
        # The limit of a replay buffer is not known.
        return grown < room
    gaps = _GAPS_PER_TEMPORARY_BYTE * _temporary_host_bytes(process, last.name)
    return on_host and not cause.text and grown < min(gaps, _NOTABLE_SHARE * room)


def _describe(where: str, growth: _Growth, rows: list[Row], process: Process) -> Candidate | None:
    onset, early, late = growth
    on_host = where == "Host"
    grown = late.bytes - early.bytes
    per_step = grown / max(late.position - early.position, 1)
    reached = max(_SIZES[where](rows[-1]), round(late.bytes))
    growing = [row for row in rows if early.unix_ns <= row.end_unix_ns <= late.unix_ns] or rows[-2:]
    cause = leaks.cause_of(process, growing, on_host, per_step)
    free = _free_bytes(on_host, rows[-1], process)
    if _may_be_harmless(cause, on_host, reached - onset.bytes, free, rows[-1], process):
        return None
    title = f"{where} memory grows by {format_bytes(round(per_step))} a step"
    title += f", from {format_bytes(round(onset.bytes))} at step {onset.number} to {format_bytes(reached)}"
    left = None if free is None else max(free, 1) * max(late.unix_ns - early.unix_ns, 1) / grown
    if left and left < _YEAR_NS:
        title += f", and will be full in about {duration(left)}"
        if on_host and process.ranks_on_host > 1:
            title += f" if all {process.ranks_on_host} ranks on the host grow alike"
    return Candidate(
        kind="memory_growth",
        title=f"{title}: {cause.text}." if cause.text else f"{title}.",
        advice=cause.advice,
        steps=(onset.number, rows[-1].last_number),
        subject=where.lower(),
        site=cause.site,
        ends_run_in_ns=left,
        is_minor=True,
    )
