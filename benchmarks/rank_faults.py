"""Seeded gloo jobs of 4 to 8 ranks in several groups, each with one fault. `SEEDS` is as in `0-49`."""

import ctypes
import datetime
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import otelprof
from benchmarks import harness
from otelprof.analysis.summary import of_run as analysis
from otelprof.ingest.stored import folders
from otelprof.tables.collectives import ranks_in

# Each with the kind of finding that it should give.
FAULTS = {
    "sleeps": "stalled",
    "skips": "mismatch",
    "reshapes": "mismatch",
    "swaps": "mismatch",
    "raises": "failed",
    "is_killed": "died",
    "holds_the_gil": "stalled",
    "evaluates_alone": "mismatch",
    "is_late": "late_rank",
    "is_stopped": "stalled",
}
_TIMEOUT = datetime.timedelta(seconds=6)
_HANG_SECONDS = 2.5
_STEPS = 100


class Plan(NamedTuple):
    fault: str
    world: int
    bad: list[int]
    step: int
    # Each divides the ranks into groups, and has the kind and size of its collective.
    calls: list[tuple[list[list[int]], str, int]]
    place: int


class _Model(torch.nn.Linear):
    def forward(self, batch):
        # Sleeping, so that the ranks do not compete for the cores.
        time.sleep(0.02)
        return super().forward(batch)


def plan_of(seed):
    chooser, fault = random.Random(seed), list(FAULTS)[seed % len(FAULTS)]
    world = chooser.randint(4, 8)
    calls = []
    for size in (2, chooser.choice([2, 3, 4]), world):
        ranks, parts = chooser.sample(range(world), world), max(world // size, 1)
        kind = chooser.choice(["all_reduce", "all_gather"])
        calls.append(
            ([sorted(ranks[at::parts]) for at in range(parts)], kind, chooser.choice([8, 256, 4096]))
        )
    chooser.shuffle(calls)
    bad = chooser.sample(range(world), chooser.choice([1, 2]) if fault in ("sleeps", "is_late") else 1)
    return Plan(
        fault, world, sorted(bad), chooser.randint(8, 20), calls, chooser.randrange(3 - (fault == "swaps"))
    )


def _misbehave(plan, calls):
    """Gives the calls that this rank makes in its faulty step."""
    at, (group, kind, size) = plan.place, calls[plan.place]

    def evaluate():
        torch.nn.Linear(1, 1).eval()
        dist.broadcast(torch.ones(3), dist.get_process_group_ranks(group)[0], group)

    def time_out():
        raise RuntimeError("DataLoader timed out after 5 seconds")

    instead = {
        "skips": [],
        "reshapes": [(group, kind, size + 2)],
        "sleeps": [lambda: time.sleep(60)],
        "holds_the_gil": [lambda: ctypes.PyDLL(None).sleep(60)],
        "is_killed": [lambda: os.kill(os.getpid(), signal.SIGKILL)],
        "is_stopped": [lambda: (time.sleep(0.3), os.kill(os.getpid(), signal.SIGSTOP))],
        "raises": [time_out],
        "evaluates_alone": [evaluate],
    }
    if plan.fault == "swaps":
        return [*calls[:at], calls[at + 1], calls[at], *calls[at + 2 :]]
    return [*calls[:at], *instead.get(plan.fault, [calls[at]]), *calls[at + 1 :]]


def _rank(plan, folder, rank, began, delay):
    os.dup2(os.open(f"{folder}/log{rank}", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OTEL_EXPORTER_OTLP_ENDPOINT="", OTEL_METRICS_EXPORTER="none")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=plan.world)
    calls = []
    for parts, kind, size in plan.calls:
        groups = [dist.new_group(part, timeout=_TIMEOUT) for part in parts]
        calls += [(group, kind, size) for group, part in zip(groups, parts, strict=True) if rank in part]
    model = _Model(4, 4)
    with otelprof.profile(dir=folder, run_id="run", stall_after="1s"):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        dist.barrier()
        for step in range(_STEPS):
            is_faulty = rank in plan.bad and step >= plan.step
            time.sleep(delay * (is_faulty and plan.fault == "is_late"))
            model(torch.ones(4)).sum().backward()
            if is_faulty:
                began.set()
            for call in _misbehave(plan, calls) if is_faulty and step == plan.step else calls:
                _make(call)
            optimizer.step()


def _make(call):
    if callable(call):
        return call()
    group, kind, size = call
    if kind == "all_reduce":
        return dist.all_reduce(torch.ones(size), group=group)
    return dist.all_gather([torch.ones(size) for _ in range(group.size())], torch.ones(size), group=group)


def summarise(plan, delay=0.02):
    """A hang is judged while it lasts, and any other fault once the ranks have gone."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        began = context.Event()
        ranks = [
            context.Process(target=_rank, args=(plan, folder, rank, began, delay))
            for rank in range(plan.world)
        ]
        for rank in ranks:
            rank.start()
        try:
            assert began.wait(120), Path(folder, "log0").read_text()
            deadline = time.monotonic() + (60 if plan.fault == "is_late" else _HANG_SECONDS)
            for rank in ranks:
                rank.join(max(deadline - time.monotonic(), 0))
            # The exporter of a rank that was killed needs a moment.
            time.sleep(0.7)
            return analysis.analyse(folders.latest(Path(folder)))
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def is_named(plan, summary):
    first = next(iter(summary.findings), None)
    return first is not None and (first.kind, first.ranks) == (FAULTS[plan.fault], plan.bad)


def run(effort):
    torch.optim.SGD([torch.ones(1)])
    seeds, named, ratios = ranks_in(os.environ.get("SEEDS", "0-49")), 0, []
    for seed in seeds:
        summary = summarise(plan := plan_of(seed))
        named += (is_right := is_named(plan, summary))
        print("ok  " if is_right else "MISS", seed, plan.fault, plan.bad, summary.verdict, flush=True)
        if plan.fault == "is_late" and is_right:
            # Medians, because eight exporters start during the first steps and compete for the cores.
            late, mended = (each.steps[0] for each in (summary, summarise(plan, delay=0)))
            saved = (late.percentiles_ns["p50"] - mended.percentiles_ns["p50"]) * (_STEPS - plan.step)
            ratios.append(summary.findings[0].share * late.mean_ns * (late.count - 1) / saved)
    harness.show(
        "Faults between ranks",
        ["", "measured", "target"],
        [
            ("jobs with exactly the right ranks and kind", f"{named} of {len(seeds)}", "48 of 50"),
            (
                "a late rank's predicted gain over the real one",
                " ".join(f"{each:.2f}" for each in ratios),
                "0.8 to 1.2",
            ),
        ],
    )
