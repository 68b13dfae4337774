"""What the defaults add to a job's memory, and what its exporter uses, while it exports and is scraped."""

import os
import subprocess
import sys
import time

from benchmarks import harness

JOB = """
import os, resource, select, sys, torch
from benchmarks import workloads

torch.set_num_threads(1)
workload = workloads.transformer()
while not select.select([sys.stdin], [], [], 0)[0]:
    workload.step()
    if workload.optimizer.state[next(workload.model.parameters())]["step"] == 20:
        print(flush=True)
sys.stdin.readline()
# A thread that must give up the GIL goes to sleep, which the kernel counts.
before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
print(flush=True)
while not os.path.exists(sys.argv[1]):
    sum(range(100_000))
print(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before)
"""
_SCRAPES = 50


def _measure(switch, seconds):
    flag = os.path.join(os.environ["OTELPROF_DIR"], f"scraped-{switch}")
    command = [sys.executable, "-c", JOB, flag]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    found = {}
    with subprocess.Popen(command, env={**os.environ, "OTELPROF": switch}, text=True, **pipes) as job:
        job.stdout.readline()
        time.sleep(3)
        if switch == "1":
            exporter = harness.exporter_of(job.pid)
            start, before = time.monotonic(), harness.cpu_seconds(exporter)
        time.sleep(seconds)
        found["job"] = harness.mebibytes(job.pid, "VmHWM")
        if switch == "1":
            found["core"] = (harness.cpu_seconds(exporter) - before) / (time.monotonic() - start)
            found["exporter"] = harness.mebibytes(exporter, "VmHWM")
        print(file=job.stdin, flush=True)
        job.stdout.readline()
        for _ in range(_SCRAPES * int(switch)):
            harness.scrape()
        open(flag, "w").close()
        found["sleeps"] = int(job.stdout.readline())
    return found


def run(effort):
    off, on = _measure("0", 1), _measure("1", max(35 * effort, 10))
    results = [
        ("peak memory added to the job, MiB", on["job"] - off["job"], 20),
        ("peak memory of the exporter, MiB", on["exporter"], 80),
        ("the exporter's share of a core, %", 100 * on["core"], 1),
        (f"times the job gave up the GIL in {_SCRAPES} scrapes", on["sleeps"], 0),
    ]
    harness.show(
        "Footprint",
        ["", "measured", "target"],
        [(name, f"{value:.3g}", harness.against(value, most)) for name, value, most in results],
    )
