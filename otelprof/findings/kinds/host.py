"""`host`: the job lacks cores, memory or the GIL."""

from collections.abc import Iterator

from otelprof.findings import wording
from otelprof.findings.steps import functions, usual_of
from otelprof.model.finding import Found
from otelprof.model.run import Process
from otelprof.model.site import shown

_LEAST_SHARE = 0.15
_LEAST_NS = 300_000_000


def find(process: Process) -> Iterator[Found]:
    run = process.time_ns
    for reason, verb in wording.WAITS.items():
        time = process.host_waits_ns.get(reason, 0)
        if time < max(_LEAST_SHARE * run, _LEAST_NS):
            continue
        detail, advice, site = "", wording.ADVICE[reason], None
        if reason in ("core", "quota") and process.threads > max(process.cores, 1):
            cores = "1 core" if process.cores == 1 else f"{process.cores:g} cores"
            detail = f": torch runs {process.threads} threads on {cores}"
            advice = "Lower OMP_NUM_THREADS or torch.set_num_threads, until all ranks' threads fit the cores."
        elif reason == "gil":
            lines = (line for each in process.steps.values() for line in usual_of(each).lines if line.thread)
            for holder in functions(lines, 1)[:1]:
                detail, site = f", which thread {holder.thread} holds at {shown(holder.site)}", holder.site
        share = min(time / run, 1)
        yield Found(
            kind="host",
            title=f"Steps {verb} for {share:.0%} of their time{detail}.",
            advice=advice,
            share=share,
            subject=reason,
            site=site,
            place=reason,
        )
