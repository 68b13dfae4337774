"""`memory_growth`: the host's or a device's memory grows, and shows no sign of levelling off."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors import memory, segmentation
from otelprof.analysis.wording import duration, format_bytes
from otelprof.tables.process import Process
from otelprof.tables.rows import Row
from otelprof.tables.site import NO_SITE, Site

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
            if growth:
                yield _describe(where, growth, rows, process)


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


def _time_left_ns(where: str, growth: _Growth, last: Row, process: Process) -> float | None:
    if where == "Host":
        free = process.free_host_bytes and process.free_host_bytes / max(process.ranks_on_host, 1)
    else:
        capacity = max((device.capacity_bytes for device in process.device_memory.values()), default=0)
        free = capacity - last.device_bytes if capacity else None
    if free is None:
        return None
    return (
        max(free, 1)
        * max(growth.late.unix_ns - growth.early.unix_ns, 1)
        / (growth.late.bytes - growth.early.bytes)
    )


def kept_at(rows: Sequence[Row], per_step: float) -> Site:
    """The line whose tensors explain this growth, from the latest two deep steps in a row that show one."""
    measured = (row.kept for row in reversed(rows) if row.kept)
    return next((site for site, size in measured if size > per_step / 3), NO_SITE)


def _describe(where: str, growth: _Growth, rows: list[Row], process: Process) -> Candidate:
    onset, early, late = growth
    grown = late.bytes - early.bytes
    per_step = grown / max(late.position - early.position, 1)
    reached = max(_SIZES[where](rows[-1]), round(late.bytes))
    title = f"{where} memory grows by {format_bytes(round(per_step))} a step"
    title += f", from {format_bytes(round(onset.bytes))} at step {onset.number} to {format_bytes(reached)}"
    left = _time_left_ns(where, growth, rows[-1], process)
    if left and left < _YEAR_NS:
        title += f", and will be full in about {duration(left)}"
        if where == "Host" and process.ranks_on_host > 1:
            title += f" if all {process.ranks_on_host} ranks on the host grow alike"
    site = kept_at(rows, per_step)
    in_children = [
        row.children_bytes for row in rows if early.unix_ns <= row.end_unix_ns <= late.unix_ns
    ] or [0]
    cause, advice = f": tensors from {site} are kept" if site else "", memory.ON_LEAKS
    profiled_since = process.profiled_since
    if where == "Host" and 2 * (in_children[-1] - in_children[0]) > grown:
        cause, site = ": most of that is in child processes, such as a DataLoader's workers", NO_SITE
        advice = (
            "A forked worker copies each Python object that it reads. Keep the dataset in NumPy arrays, "
            "tensors or Arrow, and cap any cache in it."
        )
    elif where == "Host" and not site and profiled_since is not None and profiled_since <= late.number:
        cause = f": torch.profiler has been recording since step {profiled_since}, and keeps every event"
        advice = "Stop torch.profiler, or give it a schedule that records only a few steps."
    return Candidate(
        kind="memory_growth",
        title=f"{title}{cause}.",
        advice=advice,
        steps=(onset.number, rows[-1].last_number),
        subject=where.lower(),
        site=site or None,
        ends_run_in_ns=left,
        is_minor=True,
    )
