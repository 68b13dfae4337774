"""Where the wall time of a whole run went, and how much work it did in a second."""

from collections import defaultdict

from otelprof.findings.sums import total
from otelprof.model.stored import Process

_PARTS = ("start_up", "steps", "between_steps", "eval", "checkpoint", "idle", "after_last_step")


def _sessions(processes: list[Process]) -> list[list[Process]]:
    """Each start of otelprof in a process has left a summary of its own."""
    by_process = defaultdict(list)
    for process in processes:
        if process.run_ns:
            by_process[process.rank, process.host, process.pid].append(process)
    return list(by_process.values())


def wall_time(processes: list[Process]) -> dict[str, int]:
    """The mean over the processes, in the order in which the parts come. Format 1 has none."""
    count = len(_sessions(processes))
    sums = total(process.run_ns for process in processes)
    return {part: sums.get(part, 0) // count for part in _PARTS} if count else {}


def work_per_second(processes: list[Process]) -> dict[str, float]:
    """Of all processes together, while they take steps."""
    rates = []
    for sessions in _sessions(processes):
        parts = total(each.run_ns for each in sessions)
        if seconds := (parts.get("steps", 0) + parts.get("between_steps", 0)) / 1e9:
            rates += [
                {unit: amount / seconds for unit, amount in each.timed_work.items()} for each in sessions
            ]
    return total(rates)
