"""The tables of a page that set ranks, or attempts, beside each other."""

from collections import defaultdict

from otelprof.analysis.detectors.waiting import Waits
from otelprof.analysis.summary.schema import Summary
from otelprof.analysis.wording import spans_of
from otelprof.tables.run import Run
from otelprof.tables.site import NO_SITE

_MAX_ROWS = 64


def waits(run: Run, summary: Summary) -> list[dict[str, object]]:
    """Who waits for whom, if the run hung. Ranks in the same state share a row."""
    if run.world_size == 1 or not any(each.kind in ("stalled", "mismatch") for each in summary.findings):
        return []
    processes = run.attempts[-1].processes
    blocked = {
        each.rank for each in processes if each.source or any(own.waits_for_ranks for own in each.incidents)
    }
    found, alike = Waits(processes, blocked), defaultdict(list)
    for rank, (_, group, call) in found.inside.items():
        awaited = spans_of(sorted(found.awaited.get(rank, ())))
        number = f" {call.sequence}" if call.sequence else ""
        alike[f"{call.kind}{number} of {group.title}", str(call.sizes or ""), call.site, awaited].append(rank)
    sites = {each.rank: each.open_step.site for each in processes if each.open_step}
    for rank in (each for each in found.roots if each not in found.inside):
        alike["no collective", "", sites.get(rank, NO_SITE), "nobody"].append(rank)
    rows = sorted(alike.items(), key=lambda each: (each[0][3] != "nobody", len(each[1])))
    return [
        {
            "ranks": ranks[:_MAX_ROWS],
            "who": spans_of(ranks),
            "call": call,
            "shape": shape,
            "site": site,
            "awaited": awaited,
        }
        for (call, shape, site, awaited), ranks in rows[:_MAX_ROWS]
    ]


def attempts(run: Run) -> list[dict[str, object]]:
    return [
        {
            "number": each.number,
            "last_step": max(process.last_number for process in each.processes),
            "parts_ns": {"gap": each.gap_ns, **each.parts_ns},
        }
        for each in run.attempts[-_MAX_ROWS:]
        if len(run.attempts) > 1
    ]
