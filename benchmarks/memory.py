"""Peak resident memory of a job with otelprof's defaults, and without."""

import os
import statistics
import subprocess
import sys

from benchmarks import harness

JOB = """
import torch
from benchmarks import workloads

torch.set_num_threads(1)
workload = workloads.{workload}()
for _ in range({steps}):
    workload.step()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def peak_mebibytes(script, switch):
    environment = {**os.environ, "OTELPROF": switch}
    job = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True)
    return int(job.stdout) / 1024


def run(effort):
    rows = []
    for workload, steps in (("launch_bound", 2000), ("transformer", 300)):
        script = JOB.format(workload=workload, steps=steps)
        peaks = harness.take_turns({on: lambda on=on, job=script: peak_mebibytes(job, on) for on in "01"}, 1)
        off, on = (statistics.median(peaks[switch]) for switch in "01")
        rows.append((workload, f"{off:.0f} MiB", f"{on - off:.0f} MiB", harness.against(on - off, 64)))
    harness.show("Peak memory", ["job", "without", "added", "target"], rows)
