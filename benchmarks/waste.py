"""Runs each wasteful job and its mended twin in turns, and checks the finding against the measured gain.

`CATALOGUE` is a regular expression that picks jobs.
"""

import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch._dynamo
import torch.distributed as dist

import otelprof
from benchmarks import harness
from benchmarks.catalogue.wasteful import JOBS
from otelprof.analysis.summary import of_run as analysis
from otelprof.ingest.stored import folders

_TURNS, _STEPS_A_TURN = 6, 3


def _rank(name, mended, folder, rank, pipe):
    job, _, ranks = JOBS[name]
    os.dup2(os.open(f"{folder}/log{rank}", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OTEL_EXPORTER_OTLP_ENDPOINT="", OTEL_METRICS_EXPORTER="none")
    random.seed(0)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    with otelprof.profile(dir=folder, run_id="run"):
        step = job(mended)
        for _ in range(_TURNS * _STEPS_A_TURN):
            step()
    # The clock's steps run without otelprof, so that its own figures are not their source.
    pipe.send(0)
    while pipe.recv():
        start = time.perf_counter()
        for _ in range(_STEPS_A_TURN):
            step()
        pipe.send(time.perf_counter() - start)


class _Twin:
    def __init__(self, name, mended, folder):
        context, self.pipes, self.ranks = multiprocessing.get_context("fork"), [], []
        for rank in range(JOBS[name][2]):
            own, its = context.Pipe()
            self.pipes.append(own)
            self.ranks.append(context.Process(target=_rank, args=(name, mended, folder, rank, its)))
            self.ranks[-1].start()
            its.close()
        try:
            self._wait()
        except EOFError:
            raise RuntimeError(Path(folder, "log0").read_text()) from None
        self.summary = analysis.analyse(folders.latest(Path(folder)))

    def _wait(self):
        return max([pipe.recv() for pipe in self.pipes])

    def turn(self, goes_on=True):
        for pipe in self.pipes:
            pipe.send(goes_on)
        return self._wait() if goes_on else [rank.join() for rank in self.ranks]


def measure(name):
    """The summaries of the job and of its twin, and the part of a step that mending saves."""
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        twins = _Twin(name, False, one), _Twin(name, True, other)
        turns = [[twin.turn() for twin in twins] for _ in range(_TURNS)]
        for twin in twins:
            twin.turn(goes_on=False)
    return (
        twins[0].summary,
        twins[1].summary,
        statistics.median(1 - after / before for before, after in turns),
    )


def run(effort):
    torch.optim.AdamW([torch.ones(1)])
    names = [name for name in JOBS if re.search(os.environ.get("CATALOGUE", ""), name)]
    named = in_twins = close = slower = 0
    for name in names:
        subject, (wasteful, mended, gain) = JOBS[name][1], measure(name)
        found = next((each for each in wasteful.findings[:3] if each.subject == subject), None)
        left = [each.subject for each in mended.findings if each.kind in ("waste", "input_bound")]
        is_close = found is not None and gain > 0 and 1 / 1.5 <= found.share / gain <= 1.5
        named, in_twins, close = named + bool(found), in_twins + (subject in left), close + is_close
        slower += bool(found) and gain < 0
        said = f"{found.share:.0%}" if found else " | ".join(each.title for each in wasteful.findings)
        print("ok  " if is_close else "MISS", f"{name}: measured {gain:.0%}, said {said}", *left, flush=True)
    harness.show(
        f"Waste, in {len(names)} jobs",
        ["", "measured", "target"],
        [
            ("it is in the first three findings", str(named), "90 %"),
            ("it is in the mended twin", str(in_twins), "0"),
            ("the estimate is within a factor of 1.5", str(close), "80 %"),
            ("the advice made the job slower", str(slower), "0"),
        ],
    )
