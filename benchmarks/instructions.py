"""The instructions that level `steps` adds to the job's thread. Unlike time, they barely vary."""

import contextlib
import ctypes
import gc
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import harness, workloads

_STEPS = 10
# The second has many nodes in its backward pass, and torch copies its list of callbacks for each.
_WORKLOADS = {"one layer": workloads.one_layer, "launch-bound": workloads.launch_bound}


def _count(library):
    torch.set_num_threads(1)
    # Under valgrind every step looks overdue otherwise.
    observers = {
        "off": contextlib.nullcontext,
        "on": lambda: harness.recording_alone(level="steps", slow_factor=1e6),
    }
    # Everything is imported before instrumentation starts, which makes Python 50 times slower.
    made = {name: make() for name, make in _WORKLOADS.items()}
    with observers["on"]():
        gc.disable()
    for name, workload in made.items():
        for state, observer in observers.items():
            with observer():
                harness.step_times(workload.step, 10, 0)
                library.start_counting()
                harness.step_times(workload.step, _STEPS, 0)
                library.stop_counting(f"{name}, {state}".encode())


def run(effort):
    if not shutil.which("valgrind"):
        print("Instructions are not counted, because valgrind is not installed.\n")
        return
    with tempfile.TemporaryDirectory() as folder:
        callgrind = [
            "valgrind",
            "--tool=callgrind",
            "--instr-atstart=no",
            "--collect-atstart=no",
            f"--callgrind-out-file={folder}/out",
        ]
        command = [*callgrind, sys.executable, "-m", __name__, harness.library("callgrind.cpp", folder)]
        subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": "0"}, check=True, capture_output=True)
        dumps = (
            re.search(r"Request: ([^\n]*).*\ntotals: (\d+)", file.read_text(), re.DOTALL)
            for file in Path(folder).glob("out.*")
        )
        counts = {dump[1]: int(dump[2]) / _STEPS for dump in dumps}
    pairs = {name: (counts[f"{name}, off"], counts[f"{name}, on"]) for name in _WORKLOADS}
    harness.show(
        "Instructions a step",
        ["model", "without otelprof", "added at level steps", "share"],
        [
            (name, f"{off:,.0f}", f"{on - off:,.0f}", f"{on / off - 1:.2%}")
            for name, (off, on) in pairs.items()
        ],
    )


if __name__ == "__main__":
    _count(ctypes.CDLL(sys.argv[1]))
