"""What the defaults add to a task that is forked for one call, and to the memory of a pool."""

import functools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import harness

_POOL = 30
JOB = f"""
import multiprocessing, os, sys, time, torch

torch.set_num_threads(1)
model, fork = torch.nn.Linear(4, 4), multiprocessing.get_context("fork")

def infer():
    with torch.no_grad():
        model(torch.ones(4))

def serve(_):
    while True:
        infer()
        time.sleep(0.05)

if sys.argv[1] == "tasks":
    began = time.monotonic()
    for _ in range(20):
        task = fork.Process(target=infer)
        task.start()
        task.join()
    print((time.monotonic() - began) / 20)
else:
    with fork.Pool({_POOL}) as pool:
        pool.map_async(serve, range({_POOL}), chunksize=1)
        print(*(each.pid for each in multiprocessing.active_children()), flush=True)
        sys.stdin.readline()
"""


def _start(switch, what):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(
        [sys.executable, "-c", JOB, what], env={**os.environ, "OTELPROF": switch}, **pipes
    )


def _seconds_a_task(switch):
    """It includes the start of the exporter."""
    return float(_start(switch, "tasks").communicate()[0])


def _proportional_mebibytes(pids):
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(text.split("\nPss:")[1].split()[0]) for text in texts) / 1024


def _pool(switch):
    """The memory of the job's processes, and that of their exporters."""
    with _start(switch, "pool") as job:
        workers = list(map(int, job.stdout.readline().split()))
        time.sleep(20)
        exporters = {harness.exporter_of(each) for each in workers} if switch == "1" else ()
        found = _proportional_mebibytes([job.pid, *workers]), _proportional_mebibytes(exporters)
        job.communicate(b"\n")
    return found


def run(effort):
    contenders = {switch: functools.partial(_seconds_a_task, switch) for switch in "01"}
    times = harness.take_turns(contenders, max(round(8 * effort), 3))
    added = [1e3 * (on - off) for off, on in zip(times["0"], times["1"], strict=True)]
    task, low, high = harness.with_interval(added, statistics.median)
    (without, _), (job, exporters) = _pool("0"), _pool("1")
    pool = job + exporters - without
    harness.show(
        "Workers",
        ["", "measured", "target"],
        [
            (
                "added to a forked task, ms",
                f"{task:.0f} ({low:.0f} to {high:.0f})",
                harness.against(task, 30),
            ),
            (f"added to a pool of {_POOL} (PSS), MiB", f"{pool:.0f}", harness.against(pool, 300)),
            ("the exporter's part of that, MiB", f"{exporters:.0f}", ""),
        ],
    )
