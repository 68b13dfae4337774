"""What otelprof itself has cost a run."""

from otelprof.tables.process import Process


def overhead_share(processes: list[Process]) -> float:
    overhead, time = map(sum, zip(*map(_overhead_and_time, processes), strict=True))
    return min(overhead / time, 1.0) if time else 0


def _overhead_and_time(process: Process) -> tuple[int, float]:
    """Start-up and waits for the host are left out where possible, because they would dilute the share."""
    if process.start_up_overhead_ns is None or process.time_ns <= 1:
        return process.overhead_ns, sum(row.wall_ns for row in process.overall)
    working_ns = max(process.time_ns - sum(process.host_waits_ns.values()), 0)
    return process.overhead_ns - process.start_up_overhead_ns, working_ns


def cpu_time(processes: list[Process]) -> dict[str, int]:
    """Empty for trace files, and for runs whose release did not measure it."""
    measured = [process for process in processes if process.exporter_cpu_ns]
    if not measured:
        return {}
    count = sum(process.processes for process in measured)
    return {
        "threads": sum(process.own_threads_cpu_ns for process in measured) // count,
        "exporter": sum(process.exporter_cpu_ns for process in measured) // count,
    }
