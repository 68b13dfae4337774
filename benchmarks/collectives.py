"""What the defaults add to each collective. Processes take turns, since its observer cannot be removed."""

import contextlib
import os
import statistics
import subprocess
import sys

from benchmarks import harness

_JOB = """
import sys, time, torch, torch.distributed as dist

torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model, tensor = torch.nn.Linear(4, 4), torch.ones(4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in sys.stdin:
    model(tensor).sum().backward()
    waits = sys.argv[1] == "waits"
    start = time.thread_time_ns()
    works = [dist.all_reduce(tensor, async_op=not waits) for _ in range(200)]
    spent = time.thread_time_ns() - start
    dist.barrier()
    print(spent / 200, flush=True)
    optimizer.step()
"""


def run(effort):
    for mode in ("launches", "waits"):
        _measure(mode, effort)


def _measure(mode, effort):
    times = {"off": [], "control": [], "on": []}
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", _JOB, mode],
                    env=os.environ | {"OTELPROF": str(int(name == "on")), "GLOO_SOCKET_IFNAME": "lo"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                )
            )
            for name in times
        }
        for _ in range(round(500 * effort)):
            for name, job in jobs.items():
                job.stdin.write(b"\n")
                times[name].append(float(job.stdout.readline()) / 1000)
    added = {
        name: statistics.median(b - a for a, b in zip(times["off"], own, strict=True))
        for name, own in times.items()
    }
    harness.show(
        f"all_reduce on gloo, where the thread {mode}: {statistics.median(times['off']):.0f} us",
        ["", "us added", "target"],
        [
            ("the defaults", f"{added['on']:.1f}", harness.against(added["on"], 5)),
            ("control", f"{added['control']:.1f}", ""),
        ],
    )
