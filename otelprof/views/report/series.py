"""The steps of each process as columns, reduced to what a page can hold.

`page/src/data.ts` has the same types.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from otelprof.tables.process import Process
from otelprof.tables.rows import Line, Row, without_pauses

_MAX_PROCESSES = 128
_MAX_COARSE_POINTS = 36_000
_MAX_FINE_POINTS = 20_000
_MAX_FINE_PROCESSES = 4
# Reading rows takes most of the time that a report needs.
_ROWS_TO_READ = 100_000
_MAX_STRETCHES = 400
_LINES_A_STRETCH = 20

# A thread, a phase, the user's line, and the library's line under it.
Place = tuple[str, str, str, str]


class Stretch(Struct, array_like=True):
    first: int
    last: int
    # Each has an index into the series' places, and the microseconds that were sampled there.
    times: list[tuple[int, int]]


class Series(Struct):
    """Times are means, in microseconds. Sizes are in KiB."""

    process: int
    # The first step of each point, and then the one after the last.
    numbers: list[int]
    time: list[int]
    longest: list[int]
    phases: dict[str, list[int]]
    waits: dict[str, list[int]]
    memory: dict[str, list[int]]
    steps_a_point: int
    is_longest: bool
    places: list[Place]
    stretches: list[Stretch]


def of_run(files: Sequence[Process], order: Sequence[int], left_out: list[str]) -> dict[str, list[Series]]:
    """By step name. `order` has the indices of the processes, those that matter most first."""
    found: dict[str, list[Series]] = defaultdict(list)
    fine: list[tuple[int, dict[str, list[Row]]]] = []
    rows = coarse = 0
    for place, process in enumerate(order):
        if len(fine) < _MAX_FINE_PROCESSES and rows < _ROWS_TO_READ:
            fine.append((process, _by_name(files[process].tables.steps())))
            rows += sum(map(len, fine[-1][1].values()))
            continue
        if place == _MAX_PROCESSES or coarse >= _MAX_COARSE_POINTS:
            left_out.append(
                f"The charts show {place:,} of {len(order):,} processes: those in findings, and the busiest."
            )
            break
        for name in files[process].steps:
            if points := files[process].tables.timeline(name):
                coarse += len(points)
                found[name].append(
                    _series(process, points, len(points), _whole_run(files[process], name, points))
                )
    if coarse:
        left_out.append(
            f"Single steps were read for {len(fine)} of the processes, which are offered first. "
            "The others have at most 256 points, and stack samples only for the whole run."
        )
    for process, by_name in reversed(fine):
        for name, points in by_name.items():
            room = max(_MAX_FINE_POINTS * len(points) // rows, 100)
            found[name].insert(
                0, _series(process, points, room, _stretches(points, _MAX_STRETCHES // len(by_name)))
            )
    if (most := max((each.steps_a_point for own in found.values() for each in own), default=1)) > 1:
        left_out.append(
            f"A point of a chart stands for up to {most:,} steps. A line shows the longest of them."
        )
    return found


def _by_name(points: Iterable[Row]) -> dict[str, list[Row]]:
    """Start-up would dwarf the other steps."""
    grouped = defaultdict(list)
    for point in points:
        if point.outcome not in ("start_up", "untimed"):
            grouped[point.name].append(point)
    return {name: sorted(own, key=lambda point: point.number) for name, own in grouped.items()}


def _groups(points: list[Row], most: int) -> list[list[Row]]:
    """Points that stand for several steps already stay as they are."""
    size = math.ceil(len(points) / most)
    groups: list[list[Row]] = []
    for point in points:
        if groups and len(groups[-1]) < size and point.steps == groups[-1][0].steps == 1:
            groups[-1].append(point)
        else:
            groups.append([point])
    return groups


def _columns(tables: Iterable[Sequence[dict[str, float]]], length: int) -> dict[str, list[int]]:
    columns: dict[str, list[float]] = defaultdict(lambda: [0.0] * length)
    for place, group in enumerate(tables):
        for table in group:
            for key, time in table.items():
                columns[key][place] += time / len(group) / 1000
    rounded = {key: [round(each) for each in column] for key, column in columns.items()}
    return {key: column for key, column in rounded.items() if any(column)}


def _series(
    process: int, points: list[Row], most: int, stretches: list[tuple[int, int, Counter[Place]]]
) -> Series:
    groups = _groups(points, most)
    phases = _columns(([each.means(each.phases_ns) for each in group] for group in groups), len(groups))
    memory = {
        "resident": [max(each.host_bytes for each in group) // 1024 for group in groups],
        "device": [max(each.device_bytes for each in group) // 1024 for group in groups],
    }
    places: dict[Place, int] = {}
    sampled = [
        Stretch(
            first,
            last,
            [
                (places.setdefault(key, len(places)), time // 1000)
                for key, time in times.most_common(_LINES_A_STRETCH)
            ],
        )
        for first, last, times in stretches
        if times
    ]
    return Series(
        process=process,
        numbers=[*(group[0].number for group in groups), points[-1].last_number + 1],
        time=[
            sum(each.time_ns // (each.steps or 1) for each in group) // len(group) // 1000 for group in groups
        ],
        longest=[max(each.longest_ns or each.time_ns for each in group) // 1000 for group in groups],
        phases={phase: phases[phase] for phase in without_pauses(dict.fromkeys(phases, 0))},
        waits=_columns(([each.means(each.waits_ns) for each in group] for group in groups), len(groups)),
        memory={key: column for key, column in memory.items() if any(column)},
        steps_a_point=max(sum(each.steps for each in group) for group in groups),
        is_longest=any(each.steps > 1 and not each.end_unix_ns for each in points),
        places=list(places),
        stretches=sampled,
    )


def _times(lines: Iterable[Line]) -> Counter[Place]:
    times: Counter[Place] = Counter()
    for line in lines:
        # A sample cannot yet tell that undecided time will become a forward pass.
        phase = "forward" if line.in_model and line.phase == "other" else line.phase
        times[line.thread, phase, str(line.site), str(line.inner)] += line.time_ns
    return times


def _stretches(points: list[Row], most: int) -> list[tuple[int, int, Counter[Place]]]:
    return [
        (
            group[0].number,
            group[-1].last_number,
            _times(line for each in group for line in each.lines),
        )
        for group in _groups(points, most)
    ]


def _whole_run(process: Process, name: str, points: list[Row]) -> list[tuple[int, int, Counter[Place]]]:
    lines = process.usual[name].lines
    return [(points[0].number, points[-1].last_number, _times(lines))]
