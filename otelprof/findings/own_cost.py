"""What otelprof itself has cost a run."""

from otelprof.model.run import Process


def overhead_share(processes: list[Process]) -> float:
    """Start-up is left out, unless there is nothing else, because its imports would dilute the share.

    So is the time for which the host kept steps waiting.
    """
    if started := [process for process in processes if process.time_ns > 1]:
        overhead = sum(process.overhead_ns - process.start_up_overhead_ns for process in started)
        time = sum(process.time_ns * (1 - process.kept_waiting) for process in started)
    else:
        overhead = sum(process.overhead_ns for process in processes)
        time = sum(sum(steps.phases_ns.values()) for process in processes for steps in process.steps.values())
    return min(max(overhead, 0) / time, 1) if time else 0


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
