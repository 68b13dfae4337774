"""The CPU time that the defaults add to the job's thread, beside the cost that otelprof states.

Each job is forked into three copies, so that its model lies alike in all. One copy starts otelprof, and
another is a control. The copies take short turns on one core, and otelprof's own threads may use any core.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import random
import statistics
import time

import otelprof
from benchmarks import harness, job, workloads

JOBS = (
    workloads.agent,
    workloads.many_modules,
    workloads.tokens_from_a_loader,
    workloads.convolutions,
    workloads.server,
    workloads.agent_with_epochs,
    workloads.per_sample_gradients,
)
# Each turn begins with cold caches, which would count for much in a shorter one.
_TURN_SECONDS = 0.1
_LAUNCH_SECONDS, _LEAST_TURNS = 6, 6
# The first three steps are outside the budget, and the exporter starts after them.
_WARM_UP_TURNS, _WARM_UP_SECONDS = 4, 1


def _stated_seconds():
    families = {family.name: family for family in otelprof.collector().collect()}
    return families["otelprof_overhead_seconds"].samples[0].value if families else 0


def _serve(connection, step, steps, is_profiled):
    with otelprof.profile() if is_profiled else contextlib.nullcontext(), job.heap_shuffled():
        # Which steps are recorded follows from their numbers, so each launch gets others.
        otelprof.set_step(random.SystemRandom().randrange(10**9))
        job.take_one_core()
        while True:
            with job.waiting():
                request = connection.recv()
                if request == "stop":
                    return
                if request == "stated":
                    # A step is counted a little after its end.
                    time.sleep(0.3)
                    connection.send(_stated_seconds())
                    continue
            began = time.thread_time()
            for _ in range(steps):
                step()
            spent = time.thread_time() - began
            with job.waiting():
                connection.send(spent)


@contextlib.contextmanager
def _copy(step, steps, is_profiled):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(theirs, step, steps, is_profiled)
    )
    process.start()

    def ask(request):
        ours.send(request)
        return ours.recv()

    try:
        yield ask
    finally:
        ours.send("stop")
        process.join()


def _launch(make_workload):
    """The shares that the control and otelprof add, the share that otelprof states, and a step's seconds."""
    step = make_workload().step
    step_seconds = min(harness.step_times(step, 1, 3)) / 1e9
    steps = max(round(_TURN_SECONDS / step_seconds), 1)
    # A collection would copy each page that a forked copy shares.
    gc.collect()
    gc.freeze()
    with contextlib.ExitStack() as running:
        running.callback(gc.unfreeze)
        names = random.sample(["off", "control", "on"], 3)
        copies = {name: running.enter_context(_copy(step, steps, name == "on")) for name in names}
        turns = {name: functools.partial(ask, "turn") for name, ask in copies.items()}
        harness.take_turns(turns, _WARM_UP_TURNS)
        time.sleep(_WARM_UP_SECONDS)
        stated_before = copies["on"]("stated")
        times = harness.take_turns(
            turns, max(round(_LAUNCH_SECONDS / (3 * steps * step_seconds)), _LEAST_TURNS)
        )
        stated = copies["on"]("stated") - stated_before
    off, control, on = (sum(times[name]) for name in ("off", "control", "on"))
    without = (off + control) / 2
    return control / off - 1, on / without - 1, stated / without, step_seconds


def _with_interval(shares):
    return "{:+.2%} ({:+.2%} to {:+.2%})".format(*harness.with_interval(shares))


def run(effort):
    chosen = os.environ.get("JOBS", "").split()
    rows = []
    for make_workload in (each for each in JOBS if not chosen or each.__name__ in chosen):
        launches = [_launch(make_workload) for _ in range(max(round(13 * effort), 2))]
        control, added, stated, step_seconds = zip(*launches, strict=True)
        error = abs(statistics.fmean(stated) - statistics.fmean(added))
        rows.append(
            (
                make_workload.__name__,
                f"{1000 * statistics.median(step_seconds):.1f} ms",
                _with_interval(control),
                f"{_with_interval(added)}\n{harness.against(100 * statistics.fmean(added), 1)}",
                f"{statistics.fmean(stated):.2%}\n{harness.against(100 * error, 0.5)}",
            )
        )
    harness.show("CPU time added to the job's thread", ["job", "step", "control", "otelprof", "stated"], rows)
