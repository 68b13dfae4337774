"""`host`: the job lacks cores, memory or the GIL."""

from collections.abc import Iterator
from typing import NamedTuple

from otelprof._native import CAUSE_ADVICE
from otelprof.findings.steps import functions, usual_of
from otelprof.findings.sums import time_after_start_up
from otelprof.model.finding import Finding
from otelprof.model.stored import Process

_LEAST_SHARE = 0.15
_LEAST_NS = 300_000_000


class Wait(NamedTuple):
    verb: str
    advice: str
    # Of a slow step that it explains.
    cause: str


WAITS = {
    "core": Wait("wait for a core", CAUSE_ADVICE["cpu"], "cpu"),
    "quota": Wait(
        "are held back by the CPU quota",
        "Raise the container's CPU limit, or run no more threads than it allows.",
        "cpu",
    ),
    "paused": Wait("are stopped with the whole process", CAUSE_ADVICE["paused"], "paused"),
    "paging": Wait("wait for pages to be read from disk", CAUSE_ADVICE["memory"], "memory"),
    "gil": Wait("wait for the GIL", CAUSE_ADVICE["gil"], "gil"),
}


def find(process: Process) -> Iterator[Finding]:
    run = time_after_start_up(process)
    for reason, wait in WAITS.items():
        time = process.host_waits_ns.get(reason, 0)
        if time < max(_LEAST_SHARE * run, _LEAST_NS):
            continue
        detail, advice = "", wait.advice
        if wait.cause == "cpu" and process.threads > max(process.cores, 1):
            cores = "1 core" if process.cores == 1 else f"{process.cores:g} cores"
            detail = f": torch runs {process.threads} threads on {cores}"
            advice = "Lower OMP_NUM_THREADS or torch.set_num_threads, until all ranks' threads fit the cores."
        elif reason == "gil":
            lines = (line for each in process.steps.values() for line in usual_of(each).lines if line.thread)
            detail = next(
                (f", which thread {each.thread} holds at {each.site}" for each in functions(lines, 1)), ""
            )
        share = min(time / run, 1)
        yield Finding(
            kind="host",
            title=f"Steps {wait.verb} for {share:.0%} of their time{detail}.",
            advice=advice,
            share=share,
            subject=reason,
        )
