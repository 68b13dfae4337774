"""How a run's ranks differ."""

from collections import defaultdict

from msgspec import structs

from otelprof.findings import wording
from otelprof.findings.steps import usual_of
from otelprof.findings.sums import per_step, without_pauses
from otelprof.model.collectives import MAX_RANKS
from otelprof.model.run import Process, Run
from otelprof.model.summary import Rank, RankedIncident
from otelprof.model.totals import Incident


def figures(process: Process) -> Rank:
    usual = [usual_of(each) for each in process.steps.values()]
    phases = per_step((each.phases_ns for each in usual), sum(each.steps for each in usual))
    waiting = phases.get("collective", 0)
    return Rank(
        rank=process.rank,
        attempt=process.attempt,
        host=process.host,
        pid=process.pid,
        steps=sum(each.steps for each in process.steps.values()),
        own_ns_per_step=sum(without_pauses(phases).values()) - waiting,
        waiting_ns_per_step=waiting,
        resident_bytes=process.host_memory.resident_bytes,
        children_bytes=process.host_memory.children_bytes,
        phase_ns_per_step=phases,
    )


def missing(run: Run) -> list[int]:
    return sorted(set(range(min(run.world_size, MAX_RANKS) * run.is_whole)) - run.by_rank.keys())


def loads(run: Run) -> dict[int, float]:
    """The share of each rank's steps that is its own work. Empty unless the ranks wait for each other."""
    found = (figures(own[-1]) for own in run.by_rank.values())
    loads = {
        each.rank: each.own_ns_per_step / (each.own_ns_per_step + each.waiting_ns_per_step or 1)
        for each in found
    }
    return loads if len(loads) > 1 and 0 < min(loads.values()) < 1 else {}


def incidents(run: Run) -> list[RankedIncident]:
    """Worst first. A step that was slow on several ranks is reported for the rank that waited least."""
    aligned: dict[object, list[tuple[Process, Incident]]] = defaultdict(list)
    for process in run.processes:
        for incident in process.incidents:
            together = process.world_size > 1 and incident.kind == "slow"
            key = (process.attempt, incident.step_name, incident.number) if together else id(incident)
            aligned[key].append((process, incident))
    merged: list[RankedIncident] = []
    for group in aligned.values():
        process, incident = min(group, key=lambda each: each[1].collective_ns)
        waiting = [other.rank for other, each in group if each.cause == "collective" != incident.cause]
        merged.append(RankedIncident(**structs.asdict(incident), rank=process.rank, waiting_ranks=waiting))
        if incident.kind == "slow":
            merged[-1].advice = incident.advice or wording.on_slow_step(incident, process)
    severity = {"died": -1, "error": 0, "stalled": 1, "slow": 2}
    return sorted(merged, key=lambda each: (severity.get(each.kind, 2), each.usual_ns - each.duration_ns))
