"""The steps of each process as columns, reduced to what a page can hold.

`page/src/data.ts` has the same types.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from otelprof.tables.process import Process
from otelprof.tables.rows import Row, without_pauses
from otelprof.views.report import flame
from otelprof.views.report.flame import Flame

_MAX_PROCESSES = 128
_MAX_COARSE_POINTS = 36_000
_MAX_FINE_POINTS = 20_000
_MAX_FINE_PROCESSES = 4
# Reading rows takes most of the time that a report needs.
_ROWS_TO_READ = 100_000
_MAX_STRETCHES = 400
# Decoding a process's recorded steps can take a second.
_MAX_PROCESSES_WITH_OPS = 8
# Start-up would dwarf the other steps.
_NOT_CHARTED = ("start_up", "untimed")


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
    flame: Flame | None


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
                timed = [row for row in files[process].rows_by_name[name] if row.is_timed]
                graph = flame.of_steps(files[process], timed, [], uses_ops=place < _MAX_PROCESSES_WITH_OPS)
                found[name].append(_series(process, points, len(points), graph))
    if coarse:
        left_out.append(
            f"Single steps were read for {len(fine)} of the processes, which are offered first. "
            "The others have at most 256 points, and a flame graph only of the whole run."
        )
    if coarse and len(order) > _MAX_PROCESSES_WITH_OPS:
        left_out.append(
            f"After the first {_MAX_PROCESSES_WITH_OPS} processes, "
            "only stack samples divide the flame graph's phases."
        )
    for process, by_name in reversed(fine):
        for name, points in by_name.items():
            room = max(_MAX_FINE_POINTS * len(points) // rows, 100)
            overall = _by_name(files[process].overall).get(name, [])
            groups = _groups(points, _MAX_STRETCHES // len(by_name))
            graph = flame.of_steps(files[process], overall, groups, uses_ops=True)
            found[name].insert(0, _series(process, points, room, graph))
    if (most := max((each.steps_a_point for own in found.values() for each in own), default=1)) > 1:
        left_out.append(
            f"A point of a chart stands for up to {most:,} steps. A line shows the longest of them."
        )
    if any(not each.phases for own in found.values() for each in own):
        left_out.append("Some steps were stored with only their time, so their charts have no phases.")
    return found


def _by_name(points: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for point in points:
        if point.outcome not in _NOT_CHARTED:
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


def _series(process: int, points: list[Row], most: int, graph: Flame | None) -> Series:
    groups = _groups(points, most)
    phases = _columns(([each.means(each.phases_ns) for each in group] for group in groups), len(groups))
    memory = {
        "resident": [max(each.host_bytes for each in group) // 1024 for group in groups],
        "device": [max(each.device_bytes for each in group) // 1024 for group in groups],
    }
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
        flame=graph,
    )
