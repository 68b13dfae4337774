"""`memory_growth`: the host's or a device's memory grows, and shows no sign of levelling off."""

import itertools
from collections.abc import Iterator

from otelprof._native import format_bytes
from otelprof.findings import memory
from otelprof.findings.sums import duration
from otelprof.model.finding import Found
from otelprof.model.history import Past
from otelprof.model.site import shown

_LEAST_BYTES = 48 * 2**20
_MANY_SIZES = 16
_WITH_MANY_SIZES = 4
_LEAST_STEPS = 40
_PARTS = 6
_WARM_UP_STEPS = 3
_YEAR_NS = 365 * 86400 * 10**9


def find(past: Past) -> Iterator[Found]:
    periods = past.coarse
    # An allocator goes on growing for as long as it meets new sizes.
    sizes = {row.elements for row in past.recent}
    least = _LEAST_BYTES * (_WITH_MANY_SIZES if len(sizes) > _MANY_SIZES else 1)
    free_on_device = past.device_capacity - periods[-1].device_bytes if past.device_capacity else None
    for where, figure, free in (
        ("Host", "host_bytes", past.free_on_host),
        ("Device", "device_bytes", free_on_device),
    ):
        points = [
            (each.last_number, each.end_unix_ns, size) for each in periods if (size := getattr(each, figure))
        ]
        recent = [
            (row.number, row.end_unix_ns, size) for row in past.recent[::8] if (size := getattr(row, figure))
        ]
        # Start-up is left out. A leak may set in late, so shorter and shorter ends of the run are tried.
        whole, points = points, points[len(points) // 8 :]
        ends = [points[-(len(points) >> halvings) :] for halvings in range(4)] + [recent] * (
            len(recent) > 200
        )
        if growth := next(filter(None, (_steady_growth(end, points, least) for end in ends)), None):
            yield _describe(where, _onset(whole, *growth), *growth, free, past)


_Point = tuple[int, int, int]


def _steady_growth(
    points: list[_Point], all_points: list[_Point], least: int
) -> tuple[_Point, _Point] | None:
    """An allocator that warms up grows in jumps, and by less and less. A leak grows as much late as early."""
    if len(points) < 2 * _PARTS or points[-1][0] - points[0][0] < _LEAST_STEPS:
        return None
    edges = [len(points) * part // _PARTS for part in range(_PARTS + 1)]
    # A low quartile passes over peaks, and over what the job frees as it ends.
    parts = [
        sorted(points[start:end], key=lambda point: point[2]) for start, end in itertools.pairwise(edges)
    ]
    lows = [part[len(part) // 4] for part in parts]
    rises = [later[2] - earlier[2] for earlier, later in itertools.pairwise(lows)]
    is_steady = min(rises) > 0.3 * sum(rises) / len(rises) and sum(rises[-2:]) > 0.6 * sum(rises[:2])
    # Memory that fills and empties, as a shuffle buffer does, has been this high before.
    is_new = all(size < lows[-1][2] for _, time, size in all_points if time < points[0][1])
    return (lows[0], lows[-1]) if is_steady and is_new and sum(rises) >= least else None


def _onset(points: list[_Point], early: _Point, late: _Point) -> _Point:
    """Before it, memory rose at under half of its later rate, and after it at over half."""
    rate = (late[2] - early[2]) / max(late[0] - early[0], 1)
    # The first steps warm up, which is faster than any leak.
    earlier = [each for each in points[_WARM_UP_STEPS:] if each[0] <= early[0]]
    return min(earlier, key=lambda each: each[2] - rate / 2 * each[0], default=early)


def _describe(where: str, onset: _Point, early: _Point, late: _Point, free: int | None, past: Past) -> Found:
    steps, time, grown = (max(b - a, 1) for a, b in zip(early, late, strict=True))
    last = past.coarse[-1]
    # The job may have freed it all as it ended.
    reached = max(last.host_bytes if where == "Host" else last.device_bytes, late[2])
    title = f"{where} memory grows by {format_bytes(grown // steps)} a step"
    title += f", from {format_bytes(onset[2])} at step {onset[0]} to {format_bytes(reached)}"
    ranks = past.ranks_on_host if where == "Host" else 1
    left = None if free is None else max(free, 1) * time / grown / ranks
    if left and left < _YEAR_NS:
        title += f", and will be full in about {duration(left)}"
        title += f" if all {ranks} ranks on the host grow alike" if ranks > 1 else ""
    kept = next((row.kept_bytes for row in reversed(past.coarse) if row.kept_bytes), {})
    site = next((site for site, size in kept.items() if size > grown / steps / 3), "")
    in_children = [row.children_bytes for row in past.coarse if early[0] <= row.last_number <= late[0]] or [0]
    cause = f": tensors from {shown(site)} are kept" if site else ""
    advice = memory.ON_LEAKS
    if where == "Host" and 2 * (in_children[-1] - in_children[0]) > grown:
        cause, site = ": most of that is in child processes, such as a DataLoader's workers", ""
        advice = (
            "A forked worker copies each Python object that it reads. Keep the dataset in NumPy arrays, "
            "tensors or Arrow, and cap any cache in it."
        )
    elif where == "Host" and not site and past.profiled_since is not None and past.profiled_since <= late[0]:
        cause = f": torch.profiler has been recording since step {past.profiled_since}, and keeps every event"
        advice = "Stop torch.profiler, or give it a schedule that records only a few steps."
    return Found(
        kind="memory_growth",
        title=f"{title}{cause}.",
        advice=advice,
        steps=(onset[0], last.last_number),
        subject=where.lower(),
        site=site or None,
        ends_run_in_ns=left,
    )
