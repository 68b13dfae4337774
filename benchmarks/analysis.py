"""The time and memory of `summary` and `query`, as whole commands."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import harness, long_run

_QUERY = "SELECT rank, phase, sum(time_ns) FROM phases GROUP BY ALL"
# A child's peak starts at its parent's size, so a small process starts the command.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
    "print(used.ru_maxrss, used.ru_utime + used.ru_stime)"
)


def measure(*arguments):
    """The median wall time and CPU time of three runs in seconds, and the peak in MiB."""
    times, cpu_times = [], []
    for _ in range(3):
        start = time.monotonic()
        command = [sys.executable, "-S", "-c", _MEASURE, sys.executable, "-m", "otelprof", *arguments]
        peak, cpu_time = map(
            float, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
        )
        times.append(time.monotonic() - start)
        cpu_times.append(cpu_time)
    return statistics.median(times), statistics.median(cpu_times), peak / 1024


def run(effort):
    rows = []
    for what, steps, ranks, command, target in (
        ("summary of one rank", 100_000, 1, ["summary"], 0.4),
        ("summary of 500 ranks", 100_000, 500, ["summary"], None),
        ("summary of 2,000 ranks", 100_000, 2000, ["summary"], 5),
        ("query of a million steps", 100_000, 10, ["query", _QUERY], 2),
        ("the same, where older rows are gone", 200_000, 8, ["query", _QUERY], 2),
    ):
        made, _ = long_run.make(Path(os.environ["OTELPROF_DIR"], str(len(rows))), steps, ranks)
        seconds, cpu_seconds, mebibytes = measure(command[0], made, *command[1:])
        rows.append(
            (
                what,
                f"{seconds:.2f}",
                f"{cpu_seconds:.2f}",
                f"{mebibytes:.0f}",
                harness.against(seconds, target) if target else "",
            )
        )
    harness.show("Analysis", ["", "seconds", "CPU, s", "MiB", "target, s"], rows)
