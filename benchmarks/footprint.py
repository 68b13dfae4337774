"""What the defaults add to a job's memory, and what its exporter uses, while it exports and is scraped."""

import os
import subprocess
import sys
import time

import torch
from torch import nn

from benchmarks import harness, workloads

JOB = """
import os, resource, select, sys, torch
from benchmarks import footprint

torch.set_num_threads(1)
step, steps = footprint.STEPS[sys.argv[2]](), 0
while not select.select([sys.stdin], [], [], 0)[0]:
    step()
    steps += 1
    if steps == 20:
        print(flush=True)
sys.stdin.readline()
# A thread that must give up the GIL goes to sleep, which the kernel counts.
before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
print(steps, flush=True)
while not os.path.exists(sys.argv[1]):
    sum(range(100_000))
print(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before)
"""
_SCRAPES = 50
_EXPORTER_MEBIBYTES, _EXPORTER_PERCENT = 60, 1


def _steps_of_1_ms():
    """Paced by the clock, so that a busy host lowers their rate as little as possible."""
    workload, due = workloads.one_layer(), time.monotonic()

    def step():
        nonlocal due
        workload.step()
        due = max(due + 0.001, time.monotonic() - 0.1)
        time.sleep(max(due - time.monotonic(), 0))

    return step


class _Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(128, 16, bias=False) for _ in range(3))

    def forward(self, x):
        return (self.q(x) @ self.k(x).mT / 4).softmax(-1) @ self.v(x)


class _ManyHeads(nn.Module):
    """Each head is a module of its own, so a deep step has thousands of op rows."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList(_Head() for _ in range(8)) for _ in range(24))

    def forward(self, x):
        for heads in self.layers:
            x = x + torch.cat([head(x) for head in heads], -1) / 8
        return x


STEPS = {
    "transformer": lambda: workloads.transformer().step,
    "1 ms steps": _steps_of_1_ms,
    "many small ops": lambda: workloads.Workload("", _ManyHeads(), torch.randn(16, 32, 128)).step,
}


def _measure(switch, name, seconds):
    flag = os.path.join(os.environ["OTELPROF_DIR"], f"scraped-{switch}-{name}")
    command = [sys.executable, "-c", JOB, flag, name]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    found = {}
    with subprocess.Popen(command, env={**os.environ, "OTELPROF": switch}, text=True, **pipes) as job:
        job.stdout.readline()
        first_steps_at = time.monotonic()
        time.sleep(3)
        if switch == "1":
            exporter = harness.exporter_of(job.pid)
            start, before = time.monotonic(), harness.cpu_seconds(exporter)
            time.sleep(seconds / 2)
            found["exporter halfway"] = harness.mebibytes(exporter, "VmHWM")
            time.sleep(seconds / 2)
            found["core"] = (harness.cpu_seconds(exporter) - before) / (time.monotonic() - start)
            found["exporter"] = harness.mebibytes(exporter, "VmHWM")
        found["job"] = harness.mebibytes(job.pid, "VmHWM")
        print(file=job.stdin, flush=True)
        found["rate"] = int(job.stdout.readline()) / (time.monotonic() - first_steps_at)
        for _ in range(_SCRAPES * int(switch)):
            harness.scrape()
        open(flag, "w").close()
        found["sleeps"] = int(job.stdout.readline())
    return found


def run(effort):
    off = _measure("0", "transformer", 0)
    on = {name: _measure("1", name, max(100 * effort, 10)) for name in STEPS}
    results = [
        ("peak memory added to the job, MiB", on["transformer"]["job"] - off["job"], 20),
        (f"times the job gave up the GIL in {_SCRAPES} scrapes", on["transformer"]["sleeps"], 0),
    ]
    harness.show(
        "Footprint",
        ["", "measured", "target"],
        [(name, f"{value:.3g}", harness.against(value, most)) for name, value, most in results],
    )
    harness.show(
        "The exporter",
        ["job", "steps a second", "peak halfway, MiB", "peak, MiB", "target", "share of a core, %", "target"],
        [
            (
                name,
                f"{found['rate']:.0f}",
                f"{found['exporter halfway']:.1f}",
                f"{found['exporter']:.1f}",
                harness.against(found["exporter"], _EXPORTER_MEBIBYTES),
                f"{100 * found['core']:.2f}",
                harness.against(100 * found["core"], _EXPORTER_PERCENT),
            )
            for name, found in on.items()
        ],
    )
