"""`slow_steps`: the slow steps of one cause."""

from collections import defaultdict
from collections.abc import Iterator

from otelprof.findings import ranks, wording
from otelprof.findings.sums import duration
from otelprof.model.finding import Found
from otelprof.model.run import Process, Run
from otelprof.model.site import function_of
from otelprof.model.summary import RankedIncident

# Where the time of each cause is. That of the others can be in any phase.
_PLACES = {"cpu": "core", "memory": "paging"} | {
    cause: cause for cause in ("data", "gc", "compile", "collective", "paused", "gil")
}


def find(run: Run) -> Iterator[Found]:
    groups: dict[tuple[str, str], list[RankedIncident]] = defaultdict(list)
    for incident in ranks.incidents(run):
        if incident.kind == "slow":
            groups[incident.step_name, incident.cause].append(incident)
    for (name, cause), group in groups.items():
        worst, having = group[0], sorted({each.rank for each in group})
        # Each rank's steps that are no longer listed may be the others' too.
        more_lost, more = max(_unlisted(run.by_rank[rank], name, cause) for rank in having)
        count, lost = len(group) + more, sum(each.duration_ns - each.usual_ns for each in group) + more_lost
        where = f" on rank {worst.rank}" * (len(run.by_rank) > 1)
        title = f"{wording.step_called(name, worst.number)} was slow{where}: {worst.explanation.rstrip('.')}."
        title += f" Rank {worst.rank} was late, and the others waited for it." * bool(worst.waiting_ranks)
        title += f" It is the worst of {count:,} with this cause, which lost {duration(lost)}." * (count > 1)
        yield Found(
            kind="slow_steps",
            title=title,
            advice=worst.advice,
            share=min(lost / run.time_ns, 1),
            steps=(min(each.number for each in group), max(each.number for each in group)),
            ranks=having,
            trace_id=worst.trace_id or None,
            subject=function_of(worst.site) if worst.site and cause in ("code", "op") else cause,
            site=worst.site or None,
            interval_unix_ns=worst.interval,
            blamed=worst.blamed,
            name=name,
            place=worst.detail if worst.detail in (*wording.WAITS, "allocator") else _PLACES.get(cause, ""),
            outcome="slow",
            count=count,
        )


def _unlisted(processes: list[Process], name: str, cause: str) -> tuple[int, int]:
    """The lost time, and the number, of the slow steps that have only been counted."""
    lost = count = 0
    for process in (each for each in processes if name in each.steps):
        own = (
            each
            for each in process.incidents
            if (each.kind, each.step_name, each.cause) == ("slow", name, cause)
        )
        listed = [each.duration_ns - each.usual_ns for each in own]
        count += (more := max(process.steps[name].slow.get(cause, 0) - len(listed), 0))
        # Earlier formats did not add their time up, so each is taken to be as small as any.
        lost += process.steps[name].lost_ns.get(cause, sum(listed) + more * min(listed, default=0)) - sum(
            listed
        )
    return lost, count
