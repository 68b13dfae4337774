"""A million steps with the defaults, exporting and scraped. It fails if anything grows or drifts."""

import os
import sys
import time

import torch

import otelprof
from benchmarks import harness, workloads

STEPS = 1_000_000
WARM_UP = 200_000


def scrape():
    lines = harness.scrape().splitlines()
    return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))


torch.set_num_threads(1)
with harness.backend(), otelprof.profile():
    workload = workloads.one_layer()
    resident, exported, series = [], [], []
    exporter = harness.exporter_of(os.getpid())
    for number in range(1, STEPS + 1):
        # Names that never repeat, and now and then a slow step.
        with torch.profiler.record_function(f"batch {number}"):
            if number % 9973 == 0:
                time.sleep(0.05)
        workload.step()
        if number >= WARM_UP and number % 20_000 == 0:
            series.append(len(scrape()))
            # The kernel may take back pages of libraries at any time, so those are left out.
            for sizes, process in ((resident, os.getpid()), (exported, exporter)):
                sizes.append(harness.mebibytes(process, "RssAnon") + harness.mebibytes(process, "RssShmem"))
            print(f"step {number:,}: job {resident[-1]:.1f} MiB, exporter {exported[-1]:.1f} MiB", flush=True)
    ended = []
    workload.optimizer.register_step_post_hook(lambda *_: ended.append(time.time()))
    workload.step()
    time.sleep(1)
    last = scrape()

error = abs(float(last['otelprof_last_step_timestamp_seconds{rank="0"}']) - ended[0]) * 1000
counted = float(last['otelprof_step_number{rank="0"}'])
results = [
    ("the job's memory after warm-up, range in MiB", max(resident) - min(resident), 5),
    ("the exporter's", max(exported) - min(exported), 5),
    ("series", max(series), 1800),
    ("error of the last step's timestamp, ms", error, 1),
    ("steps not counted", abs(STEPS - counted), 0),
]
harness.show(
    f"Soak: {STEPS:,} steps",
    ["", "measured", "target"],
    [(name, f"{v:.4g}", harness.against(v, most)) for name, v, most in results],
)
print(
    "dropped:",
    {name: count for name, count in last.items() if "dropped" in name and float(count)} or "nothing",
)
sys.exit(any(value > most for _, value, most in results))
