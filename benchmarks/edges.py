"""The fixed cost of a step, with the hooks and callbacks switched off and on within one process.

One heap serves both sides, so its layout cannot favour either. The control shows the noise that is left.
"""

import contextlib
import gc
import statistics
from unittest import mock

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.profiler import record_function

import otelprof
from benchmarks import harness, workloads
from otelprof import _native
from otelprof.hooks import shortcut
from otelprof.sources import probe


def _compare(workload, rounds):
    plain_backward = torch.autograd._engine_run_backward

    def turn(observed, takes_shortcut=False):
        # Two made-up steps put the callbacks back.
        for _ in range(2):
            _native.begin_phase("backward")
            _native.end_phase("backward")
            _native.optimizer_stepped(workload.optimizer)
        with contextlib.ExitStack() as off:
            if not takes_shortcut:
                _native.close_shortcut(record_function)
                off.callback(shortcut.install, contextlib.ExitStack())
            if not observed:
                probe.load().observe_nothing()
                off.enter_context(mock.patch.dict(_global_optimizer_post_hooks, clear=True))
                off.enter_context(mock.patch.object(torch.autograd, "_engine_run_backward", plain_backward))
                off.callback(gc.callbacks.append, gc.callbacks.pop())
            return min(harness.step_times(workload.step, 1, 2))

    with otelprof.profile(level="steps", slow_factor=1e6):
        harness.step_times(workload.step, 10, 0)
        turns = {
            "off": lambda: turn(False),
            "off again": lambda: turn(False),
            "level steps": lambda: turn(True, takes_shortcut=True),
            "without the shortcut": lambda: turn(True),
        }
        times = harness.take_turns(turns, rounds)
    off = times.pop("off")
    ratios = {
        name: statistics.median(a / b for a, b in zip(each, off, strict=True)) for name, each in times.items()
    }
    return workload.name, *(f"{ratio - 1:+.2%}" for ratio in ratios.values())


def run(effort):
    rows = [
        _compare(workloads.launch_bound(), round(1000 * effort)),
        _compare(workloads.transformer(), round(400 * effort)),
    ]
    harness.show(
        "The fixed cost, in one process", ["model", "off again", "level steps", "without the shortcut"], rows
    )
