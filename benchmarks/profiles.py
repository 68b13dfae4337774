"""Recorded profiles: the whole `otelprof import` command, and the handler."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import otelprof
from benchmarks import conversion, harness, workloads

# The time is that of the call alone, with no start-up and no freeing.
_LOAD = """
import json, os, sys, time
start = time.time()
trace = json.load(open(sys.argv[1]))
print(time.time() - start, flush=True)
os._exit(0)
"""
_KERNEL = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int, float*)"


def _write_trace(path, steps):
    """A GPU job of 2,000 launches a step, laid out as Kineto does. A step is 2.8 MB."""

    def write(category, name, lane, start, length, metadata):
        file.write(
            f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {lane}, "tid": {lane},\n'
            f'    "ts": {start:.3f}, "dur": {length:.3f},\n'
            f'    "args": {{\n      {json.dumps(metadata)[1:-1]}\n    }}\n  }},\n'
        )

    with open(path, "w") as file:
        file.write('{"baseTimeNanoseconds": 1760000000000000000, "traceEvents": [\n')
        for number in range(1, 2000 * steps + 1):
            start, ids = 50.0 * number, {"External id": number, "correlation": number + 9}
            inputs = {
                "External id": number,
                "Input Dims": [[64, number % 512], [64]],
                "Input type": ["float"] * 2,
            }
            launch = {
                "device": 0,
                "stream": 7,
                "registers per thread": 32,
                "grid": [96, 1, 1],
                "block": [128, 1, 1],
            }
            if number % 2000 == 1:
                write("user_annotation", f"ProfilerStep#{number // 2000}", 10, start, 100_000, {})
            for depth, name in enumerate(("aten::linear", f"aten::op{number % 40}", "aten::add")):
                write("cpu_op", name, 10, start + depth, 40 - 2 * depth, inputs)
            write("cuda_runtime", "cudaLaunchKernel", 10, start + 5, 8, ids)
            write("kernel", _KERNEL, 0, start + 20, 5 + number % 30, ids | launch)
        file.write('  {"ph": "M", "name": "process_name", "pid": 10, "args": {"name": "python"}}\n]}')


def _run(*command):
    """Seconds, peak MiB and output."""
    # A process's peak starts at that of its parent, so the parent is a small one.
    measure = (
        "import resource, subprocess, sys, time; t = time.time(); subprocess.run(sys.argv[1:], check=True);"
        "print(time.time() - t, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    lines = subprocess.run(
        [sys.executable, "-c", measure, *command], capture_output=True, check=True
    ).stdout.splitlines()
    return *map(float, lines[-1].split()), lines[0]


def _load(path):
    _, peak, seconds = _run(sys.executable, "-c", _LOAD, path)
    return float(seconds), peak


def _import(path):
    return _run(sys.executable, "-m", "otelprof", "import", path)[:2]


def _files(rounds):
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.json"), Path(folder, "large.json")
        _write_trace(small, 20)
        _write_trace(large, 200)
        contenders = {
            "json.load": lambda: _load(small),
            "import": lambda: _import(small),
            "import, 10 times the size": lambda: _import(large),
        }
        if real := os.environ.get("BENCH_TRACE"):
            contenders |= {
                "json.load, BENCH_TRACE": lambda: _load(real),
                "import, BENCH_TRACE": lambda: _import(real),
            }
        results = harness.take_turns(contenders, rounds)
        title = f"Importing {small.stat().st_size / 1e6:.0f} MB"
    medians = {
        name: [statistics.median(each) for each in zip(*runs, strict=True)] for name, runs in results.items()
    }
    harness.show(
        title,
        ["", "time", "peak memory"],
        [(name, f"{t:.2f} s", f"{m:.0f} MiB") for name, (t, m) in medians.items()],
    )
    rows = []
    for ours, theirs, measure, target in (
        ("import", "json.load", 0, 2),
        ("import", "json.load", 1, 1),
        ("import, 10 times the size", "import", 0, 11),
        ("import, BENCH_TRACE", "json.load, BENCH_TRACE", 0, 2),
        ("import, BENCH_TRACE", "json.load, BENCH_TRACE", 1, 1),
    ):
        if ours in results:
            ratio = statistics.median(
                a[measure] / b[measure] for a, b in zip(results[ours], results[theirs], strict=True)
            )
            rows.append(
                (
                    f"{ours} / {theirs}",
                    ("time", "memory")[measure],
                    f"{ratio:.2f}",
                    harness.against(ratio, target),
                )
            )
    harness.show(None, ["", "", "ratio", "target"], rows)


def _handler(workload, steps=2):
    with torch.profiler.profile() as profiler:
        harness.step_times(workload.step, steps, 0)
    start = time.thread_time_ns()
    otelprof.trace_handler(max_spans=0)(profiler)
    return (time.thread_time_ns() - start) / len(profiler.events())


def run(effort):
    _files(max(round(3 * effort), 3))
    workload = workloads.launch_bound()
    contenders = {"handler": lambda: _handler(workload), "SDK": lambda: conversion.through_the_sdk(workload)}
    times = harness.take_turns(contenders, max(round(11 * effort), 3))
    otelprof.stop()
    ratio = statistics.median(sdk / own for own, sdk in zip(*times.values(), strict=True))
    harness.show(
        "The handler, CPU time an event",
        ["otelprof", "prof.events(), SDK spans, SDK encoder", "ratio", "target"],
        [
            (
                *(f"{statistics.median(each):,.0f} ns" for each in times.values()),
                f"{ratio:.0f}",
                harness.against(ratio, 10, at_most=False),
            )
        ],
    )
