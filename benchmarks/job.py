"""A training job that takes turns. It imports otelprof only if `OTELPROF` has switched that on."""

import contextlib
import ctypes
import os
import random
import socket
import statistics
import sys

from benchmarks import harness

_CORE = min(os.sched_getaffinity(0))
_FIRST_STEPS = 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextlib.contextmanager
def heap_shuffled():
    """Where a job's objects happen to lie is worth up to 3 %. This makes that noise, and not a bias."""
    chooser = random.Random()
    # Python's objects, and a few blocks the size of tensors.
    powers = [chooser.uniform(3, 14) for _ in range(2000)] + [chooser.uniform(14, 19) for _ in range(40)]
    blocks = [bytes(int(2**power)) for power in powers]
    held = chooser.sample(blocks, len(blocks) // 2)
    del blocks
    yield held


def _keep_freed_memory():
    """glibc's thresholds rise when a large block is freed, so an observer could spare a job page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)


@contextlib.contextmanager
def waiting():
    """Counted as a checkpoint, the wait is left out of otelprof's idea of a step."""
    native = sys.modules.get("otelprof._native")
    if native:
        native.begin_phase("checkpoint")
    yield
    if native:
        native.end_phase("checkpoint")


def take_one_core():
    os.sched_setaffinity(0, {_CORE})
    _keep_freed_memory()


def serve(connection, step, steps):
    """Runs a turn for each line, and answers with its mean step time."""
    take_one_core()
    with connection.makefile("rw") as lines:
        while True:
            with waiting():
                asked = lines.readline()
            if asked != "go\n":
                return
            # The first step refills the caches that the other copies emptied.
            print(statistics.fmean(harness.step_times(step, 1, steps)), file=lines, flush=True)


@heap_shuffled()
def main(observe=lambda workload: workload.step):
    """`observe` gives the step to time. The arguments come from `copies.launched`."""
    # Only now, so that torch's own objects lie differently in each launch.
    import torch

    from benchmarks import workloads

    make_workload, steps, port = sys.argv[1:]
    torch.set_num_threads(1)
    # The first optimizer's imports would fill the holes that the shuffle leaves.
    torch.optim.SGD([torch.zeros(1)])
    with heap_shuffled():
        step = observe(getattr(workloads, make_workload)())
        # An observer's threads start here, before they could inherit the one core.
        harness.step_times(step, _FIRST_STEPS, 0)
        if otelprof := sys.modules.get("otelprof"):
            # Which steps are recorded follows from their numbers, so each launch gets others.
            otelprof.set_step(random.randrange(10**9))
        serve(socket.create_connection(("127.0.0.1", int(port))), step, int(steps))


if __name__ == "__main__":
    main()
