"""What recording every op adds to a step."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

import otelprof
from benchmarks import harness, twins, workloads
from otelprof.sources import probe


@functools.cache
def _empty_library():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("empty_callbacks.cpp"), Path(folder, "empty.so")
        subprocess.run([*probe.command([source]), "-fvisibility=default", "-o", library], check=True)
        return ctypes.CDLL(library)


@contextlib.contextmanager
def empty_callbacks():
    _empty_library().add_callbacks()
    yield


@contextlib.contextmanager
def torch_profiler(**options):
    """Never stopped: only its time while recording counts."""
    profiler = torch.profiler.profile(**options)
    profiler.start()
    yield


OBSERVERS = {
    "off": contextlib.nullcontext,
    "empty callbacks": empty_callbacks,
    "otelprof steps": lambda: otelprof.profile(level="steps"),
    "otelprof ops": lambda: otelprof.profile(level="ops"),
    "torch.profiler": torch_profiler,
    "otelprof deep": lambda: otelprof.profile(level="deep"),
    "torch.profiler, all": functools.partial(
        torch_profiler, record_shapes=True, profile_memory=True, with_stack=True, with_flops=True
    ),
}
TARGETS = [
    ("otelprof ops", "empty callbacks", 1.3),
    ("otelprof ops", "torch.profiler", 0.4),
    ("otelprof deep", "torch.profiler, all", 0.6),
]


def run(effort):
    _empty_library()
    for make, steps, rounds in ((workloads.launch_bound, 3, 10), (workloads.transformer, 1, 7)):
        _compare(make, steps, rounds, max(round(40 * effort), 3))


def _compare(make, steps, rounds, launches):
    workload = make()
    ops = workload.count_ops()
    contenders = {
        name: functools.partial(twins.forked, each, make, steps) for name, each in OBSERVERS.items()
    }
    times = twins.compare(contenders, launches, rounds)
    usual = twins.usual(times)
    added = {name: twins.added(times, name, twins.in_the_median_round) for name in list(times)[1:]}
    harness.show(
        f"Recording: {workload.name}, {ops} ops in {usual / 1e6:.2f} ms",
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
        rows.append(
            (
                f"{ours} / {theirs}",
                f"{ratio:.3f}",
                harness.against(ratio, target) if clear else "in the noise",
            )
        )
    harness.show(None, ["time added", "ratio", "target"], rows)
