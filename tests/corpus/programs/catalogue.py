"""Runs the job of `benchmarks.catalogue` that the argument names."""

import random
import sys

import torch.distributed as dist

from benchmarks.catalogue.training import CASES
from benchmarks.catalogue.wasteful import JOBS
from benchmarks.real import stopwatch

random.seed(0)
name = sys.argv[1]
stopwatch.time_training()
if name in JOBS:
    step = JOBS[name][0](mended=False)
    for _ in range(50):
        step()
else:
    if CASES[name].ranks > 1:
        dist.init_process_group("gloo")
    CASES[name].job()
