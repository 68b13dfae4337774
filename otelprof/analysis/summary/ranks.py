"""How a run's ranks differ."""

from otelprof.analysis.summary.schema import Rank
from otelprof.tables.collectives import MAX_RANKS
from otelprof.tables.process import Process
from otelprof.tables.rows import per_step, without_pauses
from otelprof.tables.run import Run


def figures(process: Process) -> Rank:
    usual = list(process.usual.values())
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
    return sorted(set(range(min(run.world_size, MAX_RANKS))) - run.by_rank.keys()) if run.is_whole else []
