"""The time and the memory that reading a large snapshot takes, and what the allocator's tracker costs."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness

_TESTS = Path(__file__).parents[1] / "tests"
_ALLOCATING = """
import sys, time, torch

model = torch.nn.Linear(4, 4, bias=False).cuda()
with torch.no_grad():
    for _ in range(5):
        model(torch.zeros(4, 4, device="cuda"))
for _ in sys.stdin:
    start = time.thread_time_ns()
    for _ in range(2000):
        torch.empty(4, device="cuda")
    print((time.thread_time_ns() - start) / 2000, flush=True)
"""


def _write_snapshot(file):
    def frames(number):
        return [{"filename": f"/job/m{at}.py", "line": number % 500, "name": "forward"} for at in range(12)]

    events = [
        {
            "action": action,
            "addr": 512 * (number - back),
            "size": 512,
            "time_us": number,
            "frames": frames(number),
        }
        for number in range(138_000)
        for action, back in (("alloc", 0), ("free_completed", 1000))
    ]
    file.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))


def _snapshot():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "snapshot.pickle")
        # In a process of its own, because a child's peak of memory begins at its parent's.
        subprocess.run([sys.executable, "-m", __name__, file], check=True)
        start = time.monotonic()
        reader = subprocess.Popen(
            [sys.executable, "-m", "otelprof", "summary", file], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(reader.pid, 0)
        assert status == 0
        size = f"a snapshot of {file.stat().st_size / 1e6:.0f} MB"
    return size, f"{time.monotonic() - start:.1f} s, {usage.ru_maxrss >> 10} MiB", "10 s, 2 GiB"


def _tracker(effort):
    """Processes take turns on the simulated GPU. Level `steps` never attaches the tracker."""
    sys.path.append(str(_TESTS))
    from support import doubles

    variables = (
        os.environ | {name: str(value) for name, value in doubles.variables().items()} | {"OTELPROF": "1"}
    )
    jobs = [
        subprocess.Popen(
            [sys.executable, "-c", _ALLOCATING],
            env=variables | {"OTELPROF_LEVEL": level, "OTELPROF_BUDGET": "0.0001%"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        for level in ("steps", "auto")
    ]
    rounds = [
        [job.stdin.write(b"\n") and float(job.stdout.readline()) for job in jobs]
        for _ in range(round(300 * effort))
    ]
    for job in jobs:
        job.communicate()
    added, usual = (statistics.median(each) for each in zip(*((b - a, a) for a, b in rounds), strict=True))
    return "the tracker, for an allocation and its free", f"{added:.0f} ns on {usual:.0f} ns", ""


def run(effort):
    harness.show("Memory", ["", "measured", "target"], [_snapshot(), _tracker(effort)])


if __name__ == "__main__":
    _write_snapshot(Path(sys.argv[1]))
