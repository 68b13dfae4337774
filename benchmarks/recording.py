"""What each level adds to a step. One process starts and stops each observer in turn, on one heap."""

import contextlib
import ctypes
import functools
import json
import os
import statistics
import tempfile

import torch

from benchmarks import harness, workloads
from otelprof.runtime import lifecycle

# otelprof exports a session's first three steps, so those are timed apart from the rest.
_FIRST_STEPS = 4
_TARGETS = [
    ("ops", "empty callbacks", 1.3),
    ("ops", "torch.profiler", 0.4),
    ("deep", "torch.profiler, all", 0.6),
]


@contextlib.contextmanager
def _empty_callbacks(library):
    handle = library.add_callbacks()
    yield
    library.remove_callbacks(ctypes.c_uint64(handle))


@contextlib.contextmanager
def _on_one_core():
    """The drain thread inherits this, and so takes its time from the job."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with harness.recording_alone(level="ops"):
        yield
    os.sched_setaffinity(0, cores)


def _turn(observer, workload, steps):
    """The nanoseconds added to each of the first steps, to each later one, and the time of a step without."""
    before = harness.step_times(workload.step, 1, steps // 2)
    with observer():
        first = harness.step_times(workload.step, 0, _FIRST_STEPS)
        later = harness.step_times(workload.step, 0, steps)
    usual = statistics.fmean(before + harness.step_times(workload.step, 2, steps // 2))
    return statistics.fmean(first) - usual, statistics.fmean(later) - usual, usual


def _compare(workload, observers, steps, rounds):
    contenders = {name: functools.partial(_turn, each, workload, steps) for name, each in observers.items()}
    results = {
        name: list(zip(*turns, strict=True)) for name, turns in harness.take_turns(contenders, rounds).items()
    }
    usual = statistics.median(time for _, _, times in results.values() for time in times)
    added = {name: harness.with_interval(later, statistics.median) for name, (_, later, _) in results.items()}
    harness.show(
        f"Recording: {workload.name}, {workload.count_ops()} ops in {usual / 1e6:.2f} ms, {rounds} rounds",
        ["observer", "added to a step", "95 % interval", "share", f"first {_FIRST_STEPS} steps"],
        [
            (
                name,
                f"{time / 1e3:+.0f} us",
                f"{low / 1e3:+.0f} to {high / 1e3:+.0f}",
                f"{time / usual:+.1%}",
                f"{statistics.median(results[name][0]) / usual:+.1%}",
            )
            for name, (time, low, high) in added.items()
        ],
    )
    return {name: time for name, (time, _, _) in added.items()}


def _plain_python():
    """A step that is nearly all calls of Python functions, as in a simulator or a tokenizer."""

    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    workload = workloads.one_layer()
    train = workload.step
    workload.name, workload.step = "plain Python", lambda: (fibonacci(24), train())
    return workload


def _estimated(level, workload, steps):
    """What otelprof itself says that a step has cost."""
    with harness.recording_alone(level=level):
        harness.step_times(workload.step, 0, steps)
    return json.loads(lifecycle.THIS_PROCESS.last_recorded.totals)["overhead_ns"] / steps


def run(effort):
    with tempfile.TemporaryDirectory() as folder:
        library = ctypes.CDLL(harness.library("empty_callbacks.cpp", folder))
    levels = {
        level: functools.partial(harness.recording_alone, level=level) for level in ("steps", "ops", "deep")
    }
    fixed = {"nothing": contextlib.nullcontext, "steps": levels["steps"]}
    cost = _compare(workloads.launch_bound(), fixed, 8, round(250 * effort))["steps"] / 1e3
    rows = [("launch-bound", "steps, us", f"{cost:.0f}", harness.against(cost, 60))]
    observers = {
        "empty callbacks": functools.partial(_empty_callbacks, library),
        "ops": levels["ops"],
        "ops, on one core": _on_one_core,
        "torch.profiler": torch.profiler.profile,
        "deep": levels["deep"],
        "torch.profiler, all": functools.partial(
            torch.profiler.profile, record_shapes=True, profile_memory=True, with_stack=True, with_flops=True
        ),
    }
    for workload, steps, rounds in ((workloads.launch_bound(), 8, 40), (workloads.transformer(), 4, 25)):
        added = _compare(workload, observers, steps, max(round(rounds * effort), 3))
        for ours, theirs, target in _TARGETS:
            ratio = added[ours] / added[theirs]
            rows.append((workload.name, f"{ours} / {theirs}", f"{ratio:.2f}", harness.against(ratio, target)))
        for level in ("ops", "deep"):
            ratio = _estimated(level, workload, 50) / added[level]
            rows.append((workload.name, f"{level}: estimated / measured", f"{ratio:.2f}", ""))
    plain = _plain_python()
    added = _compare(
        plain, {"nothing": contextlib.nullcontext, "deep": levels["deep"]}, 8, round(40 * effort)
    )
    ratio = 1 + added["deep"] / statistics.median(harness.step_times(plain.step, 1, 20))
    rows.append((plain.name, "a deep step / one without", f"{ratio:.2f}", harness.against(ratio, 1.2)))
    harness.show(None, ["model", "time added", "measured", "target"], rows)
