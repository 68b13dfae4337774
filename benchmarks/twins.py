"""Copies of one job, each under its own observer, that take short turns on one core.

A shared machine's speed wanders by more than the costs in question, within a second. Turns of a few
steps cancel that.
"""

import contextlib
import os
import random
import socket
import statistics
import traceback

from benchmarks import harness
from otelprof import _native

_CORE = min(os.sched_getaffinity(0))


def serve(connection, step, steps):
    """Runs a turn for each line, and answers with its mean step time."""
    os.sched_setaffinity(0, {_CORE})
    with connection.makefile("rw") as lines:
        while True:
            # Counted as a checkpoint, the wait is left out of otelprof's idea of a step.
            _native.begin_phase("checkpoint")
            asked = lines.readline()
            _native.end_phase("checkpoint")
            if asked != "go\n":
                return
            # The first step refills the caches that the other copies emptied.
            print(statistics.fmean(harness.step_times(step, 1, steps)), file=lines, flush=True)


@contextlib.contextmanager
def turns_of(connection):
    with connection, connection.makefile("rw") as lines:

        def turn():
            print("go", file=lines, flush=True)
            return float(lines.readline())

        try:
            yield turn
        finally:
            print("stop", file=lines, flush=True)


@contextlib.contextmanager
def _heap_shuffled():
    """Where a job's objects happen to lie is worth up to 3 %. This makes that noise, and not a bias."""
    chooser = random.Random()
    # Python's objects, and a few blocks the size of tensors.
    powers = [chooser.uniform(3, 14) for _ in range(2000)] + [chooser.uniform(14, 19) for _ in range(40)]
    blocks = [bytes(int(2**power)) for power in powers]
    held = chooser.sample(blocks, len(blocks) // 2)
    del blocks
    yield held


@contextlib.contextmanager
def forked(observer, make_workload, steps):
    """As in real use, the observer starts before the model is built. It may give a function to call on it."""
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            with observer() as attach, _heap_shuffled():
                workload = make_workload()
                if attach:
                    attach(workload.model)
                serve(theirs, workload.step, steps)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    theirs.close()
    with turns_of(ours) as turn:
        yield turn
    os.waitpid(child, 0)


def compare(contenders, launches, rounds):
    """Gives each contender's times, a list for each launch. Each is a context that gives a turn."""
    times = {name: [] for name in contenders}
    for _ in range(launches):
        with contextlib.ExitStack() as running:
            # A copy's place in the order of forks would otherwise be a bias.
            order = random.sample(list(contenders), len(contenders))
            turns = {name: running.enter_context(contenders[name]()) for name in order}
            # What a job pays only once, such as exporting its first steps, is left out.
            harness.take_turns(turns, 5)
            for name, each in harness.take_turns(turns, rounds).items():
                times[name].append(each)
    return times


def over_all_steps(on, off):
    """For a cost that falls on few steps."""
    return sum(on) / sum(off)


def in_the_median_round(on, off):
    """For a cost that falls on every step. It is steadier."""
    return statistics.median(ours / theirs for ours, theirs in zip(on, off, strict=True))


def added(times, name, ratio):
    """The share that a contender adds to `off`, and its 95 % interval over launches."""
    shares = [ratio(on, off) - 1 for on, off in zip(times[name], times["off"], strict=True)]
    return harness.mean_with_interval(shares)


def usual(times):
    return statistics.median(time for launch in times["off"] for time in launch)
