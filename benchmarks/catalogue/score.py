"""Runs each job in a fork, and scores the verdict. `CATALOGUE` is a regular expression that picks jobs."""

import contextlib
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import torch._dynamo
import torch.distributed as dist

import otelprof
from benchmarks import harness
from benchmarks.catalogue import faults, healthy  # noqa: F401
from benchmarks.catalogue.training import CASES
from otelprof.analysis.summary import of_run as analysis
from otelprof.ingest.stored import folders
from otelprof.tables.run import NoRun, Run

_CAUSES_OF_THE_HOST = ("cpu", "paused", "memory")
_PATTERNS = ("memory_growth", "drift", "regression", "periodic")


def _rank(case, folder, rank):
    os.dup2(os.open(f"{folder}/log{rank}", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # A forked child makes torch's thread pool again, and two threads that do so at once can crash it.
    torch.set_num_threads(1)
    random.seed(0)
    if case.ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=case.ranks)
    with otelprof.profile(dir=folder, run_id="run", stall_after="2s" if case.ranks > 1 else None):
        case.job()


def summarise(case):
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            multiprocessing.get_context("fork").Process(target=_rank, args=(case, folder, rank))
            for rank in range(case.ranks)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        # The exporter of a rank that was killed needs a moment.
        for _ in range(100):
            with contextlib.suppress(NoRun):
                processes = folders.latest(Path(folder)).processes
                if len(processes) == case.ranks and all(
                    each.finished or any(incident.kind == "died" for incident in each.incidents)
                    for each in processes
                ):
                    break
            time.sleep(0.1)
        else:
            print(Path(folder, "log0").read_text()[-2000:])
        return analysis.analyse(Run(processes))


def run(effort):
    torch.optim.AdamW([torch.ones(1)])
    chosen = {name: case for name, case in CASES.items() if re.search(os.environ.get("CATALOGUE", ""), name)}
    found = steps = blamed = patterns = 0
    for name, case in chosen.items():
        summary = summarise(case)
        if case.cause:
            # Larger inputs may be intended, so any change that would save time comes before them.
            mentions = [finding.title for finding in summary.findings if finding.kind == "more_work"]
            is_right = bool(re.search(case.cause, " ".join([summary.verdict, summary.advice, *mentions])))
            found += is_right
        else:
            slow = sum(
                count
                for each in summary.steps
                for cause, count in each.slow.items()
                if cause not in _CAUSES_OF_THE_HOST
            )
            wrong = [each.title for each in summary.findings if each.kind in _PATTERNS]
            steps += sum(rank.steps for rank in summary.ranks)
            blamed, patterns, is_right = blamed + slow, patterns + bool(wrong), not (slow or wrong)
        shown = summary.findings[: 1 if is_right else 3]
        said = " | ".join(each.title for each in shown) or summary.verdict
        print("ok  " if is_right else "MISS", f"{name}: {said}", flush=True)
    count = sum(bool(case.cause) for case in chosen.values())
    harness.show(
        "Catalogue",
        ["", "measured", "target"],
        [
            ("faults whose cause is in the verdict", f"{found} of {count}", "90 %"),
            ("healthy steps blamed on the job", f"{blamed} of {steps:,}", "under 1 in 1,000"),
            ("healthy jobs with growth, a change or a period", f"{patterns} of {len(chosen) - count}", "0"),
        ],
    )
