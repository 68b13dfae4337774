"""A training job that takes turns. It imports otelprof only if `OTELPROF` has switched that on."""

import contextlib
import os
import random
import socket
import statistics
import sys

import torch

from benchmarks import harness, workloads

_CORE = min(os.sched_getaffinity(0))
_FIRST_STEPS = 10


@contextlib.contextmanager
def _waiting():
    """Counted as a checkpoint, the wait is left out of otelprof's idea of a step."""
    native = sys.modules.get("otelprof._native")
    if native:
        native.begin_phase("checkpoint")
    yield
    if native:
        native.end_phase("checkpoint")


def serve(connection, step, steps):
    """Runs a turn for each line, and answers with its mean step time."""
    os.sched_setaffinity(0, {_CORE})
    with connection.makefile("rw") as lines:
        while True:
            with _waiting():
                asked = lines.readline()
            if asked != "go\n":
                return
            # The first step refills the caches that the other copies emptied.
            print(statistics.fmean(harness.step_times(step, 1, steps)), file=lines, flush=True)


def main(observe=lambda workload: workload.step):
    """`observe` gives the step to time. The arguments come from `twins.launched`."""
    make_workload, steps, port = sys.argv[1:]
    torch.set_num_threads(1)
    step = observe(getattr(workloads, make_workload)())
    # An observer's threads start here, before they could inherit the one core.
    harness.step_times(step, _FIRST_STEPS, 0)
    if otelprof := sys.modules.get("otelprof"):
        # Which steps are recorded follows from their numbers, so each launch gets others.
        otelprof.set_step(random.randrange(10**9))
    serve(socket.create_connection(("127.0.0.1", int(port))), step, int(steps))
    # With its collector down, a job would take seconds to flush.
    os._exit(0)


if __name__ == "__main__":
    main()
