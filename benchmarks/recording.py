"""What recording every op adds to a step."""

import contextlib
import ctypes
import functools
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch

import otelprof
from benchmarks import harness, workloads
from otelprof.sources import probe


@functools.cache
def _empty_library():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("empty_callbacks.cpp"), Path(folder, "empty.so")
        subprocess.run([*probe.command([source]), "-fvisibility=default", "-o", library], check=True)
        return ctypes.CDLL(library)


@contextlib.contextmanager
def empty_callbacks():
    _empty_library().set_enabled(True)
    yield
    _empty_library().set_enabled(False)


OBSERVERS = {
    "off": contextlib.nullcontext,
    "empty callbacks": empty_callbacks,
    "otelprof steps": lambda: otelprof.profile(level="steps"),
    "otelprof ops": lambda: otelprof.profile(level="ops"),
    "torch.profiler": torch.profiler.profile,
}
TARGETS = [("otelprof ops", "empty callbacks", 1.3), ("otelprof ops", "torch.profiler", 0.4)]


def run(effort):
    for workload, warm_up, steps, rounds in (
        (workloads.launch_bound(), 8, 15, 100),
        (workloads.transformer(), 5, 7, 30),
    ):
        _compare(workload, warm_up, steps, max(round(rounds * effort), 3))


def _compare(workload, warm_up, steps, rounds):
    def turn(observer):
        with observer():
            return statistics.median(harness.step_times(workload.step, warm_up, steps))

    ops = workload.count_ops()
    times = harness.take_turns({name: functools.partial(turn, each) for name, each in OBSERVERS.items()}, rounds)
    off = times.pop("off")
    usual = statistics.median(off)
    added = {
        name: harness.median_with_interval([on / base - 1 for on, base in zip(each, off, strict=True)])
        for name, each in times.items()
    }
    harness.show(
        f"Recording: {workload.name}, {ops} ops in {usual / 1e6:.2f} ms, {rounds} rounds",
        ["observer", "added to a step", "95 % interval", "an op"],
        [
            (name, f"{share:+.1%}", f"{low:+.1%} to {high:+.1%}", f"{share * usual / ops:.0f} ns")
            for name, (share, low, high) in added.items()
        ],
    )
    rows = []
    for ours, theirs, target in TARGETS:
        ratio = added[ours][0] / added[theirs][0]
        _, low, high = added[theirs]
        clear = high - low < low / 2
        rows.append((f"{ours} / {theirs}", f"{ratio:.2f}", harness.against(ratio, target) if clear else "in the noise"))
    harness.show(None, ["time added", "ratio", "target"], rows)
