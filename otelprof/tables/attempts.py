"""A launcher that restarts a job makes attempts, which follow each other."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from otelprof.tables.process import Process
from otelprof.tables.rows import total


class Attempt(NamedTuple):
    number: int
    processes: list[Process]
    # A process's mean time in each part of the attempt.
    parts_ns: dict[str, float]
    # From the end of the one before until its processes began.
    gap_ns: int


def attempts_of(processes: Iterable[Process]) -> list[Attempt]:
    by_number = defaultdict(list)
    for process in processes:
        by_number[process.attempt].append(process)
    attempts, last_end = [], None
    for number, own in sorted(by_number.items()):
        timed = [each for each in own if each.run_ns]
        # Each start of otelprof in one process has its own part of that process's time.
        count = len({(each.rank, each.host, each.pid) for each in timed})
        parts = {part: time / count for part, time in total(each.run_ns for each in timed).items()}
        ends = [
            each.last_step_unix_ns + each.run_ns["after_last_step"]
            for each in timed
            if each.last_step_unix_ns
        ]
        end = sum(ends) // len(ends) if ends else None
        gap = max(end - sum(parts.values()) - last_end, 0) if end and last_end else 0
        attempts.append(Attempt(number, own, parts, round(gap)))
        last_end = end
    return attempts
