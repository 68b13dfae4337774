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
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure(*arguments):
    """The median of three runs in seconds, and the peak in MiB."""
    times = []
    for _ in range(3):
        start = time.monotonic()
        command = [sys.executable, "-S", "-c", _MEASURE, sys.executable, "-m", "otelprof", *arguments]
        peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        times.append(time.monotonic() - start)
    return statistics.median(times), peak / 1024


def run(effort):
    rows = []
    for what, steps, ranks, command, target in (
        ("summary of one rank", 100_000, 1, ["summary"], 0.4),
        ("summary of 500 ranks", 100_000, 500, ["summary"], None),
        ("summary of 2,000 ranks", 100_000, 2000, ["summary"], 10),
        ("query of a million steps", 100_000, 10, ["query", _QUERY], 3),
        ("the same, where older rows are gone", 200_000, 8, ["query", _QUERY], 3),
    ):
        made, _ = long_run.make(Path(os.environ["OTELPROF_DIR"], str(len(rows))), steps, ranks)
        seconds, mebibytes = measure(command[0], made, *command[1:])
        rows.append(
            (what, f"{seconds:.2f}", f"{mebibytes:.0f}", harness.against(seconds, target) if target else "")
        )
    harness.show("Analysis", ["", "seconds", "MiB", "target, s"], rows)
