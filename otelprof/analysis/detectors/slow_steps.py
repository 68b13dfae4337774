"""`slow_steps`: the slow steps of one cause."""

from collections.abc import Iterator

from otelprof.analysis import wording
from otelprof.analysis.claims.candidate import OWN, Candidate, Claim, Selection, host_wait, spread
from otelprof.analysis.detectors import incidents
from otelprof.analysis.detectors.incidents import RankedIncident
from otelprof.analysis.wording import duration
from otelprof.tables.process import Process
from otelprof.tables.rows import Row, grouped, total, without_pauses
from otelprof.tables.run import Run

# The reason for waiting that goes with each of the host's causes.
_HOST_WAITS = {"cpu": "core", "memory": "paging", "paused": "paused", "gil": "gil"}


def find(run: Run) -> Iterator[Candidate]:
    every = incidents.of_run(run)
    held_up = incidents.waited_for(every)
    slow = (incident for incident in every if incident.kind == "slow" and id(incident) not in held_up)
    for (name, cause), group in grouped(slow, lambda incident: (incident.step_name, incident.cause)).items():
        worst, ranks = group[0], sorted({incident.rank for incident in group})
        if cause == "input" and all(
            wording.has_usual_inputs_as_large(process, name) for process in run.by_rank[worst.rank]
        ):
            continue
        # Each rank's steps that are no longer listed may be the others' too.
        more_lost, more = max(_unlisted(run.by_rank[rank], name, cause) for rank in ranks)
        count = len(group) + more
        lost = sum(incident.duration_ns - incident.usual_ns for incident in group) + more_lost
        where = f" on rank {worst.rank}" if len(run.by_rank) > 1 else ""
        title = f"{wording.step_called(name, worst.number)} was slow{where}: {worst.explanation.rstrip('.')}."
        if worst.waiting_ranks:
            title += f" Rank {worst.rank} was late, and the others waited for it."
        if count > 1:
            title += f" It is the worst of {count:,} with this cause, which lost {duration(lost)}."
        yield Candidate(
            kind="slow_steps",
            title=title,
            advice=worst.advice,
            steps=(min(each.number for each in group), max(each.number for each in group)),
            ranks=ranks,
            trace_id=worst.trace_id or None,
            subject=str(worst.site.whole_function) if worst.site and cause in ("code", "op") else cause,
            site=worst.site or None,
            interval_unix_ns=worst.interval,
            step_name=name,
            blamed=worst.blamed,
            claims=_claims(lost, worst, run),
            stated_ns=lost,
        )


def _rows(process: Process, name: str, cause: str) -> list[Row]:
    return [row for row in process.rows_by_name.get(name, ()) if row.outcome == cause]


def _unlisted(processes: list[Process], name: str, cause: str) -> tuple[int, int]:
    """The lost time, and the number, of the slow steps that are no longer among the incidents."""
    rows = [row for process in processes for row in _rows(process, name, cause)]
    listed = [
        incident.duration_ns - incident.usual_ns
        for process in processes
        for incident in process.incidents
        if (incident.kind, incident.step_name, incident.cause) == ("slow", name, cause)
    ]
    count = sum(row.steps for row in rows) - len(listed)
    return (max(sum(row.excess_ns for row in rows) - sum(listed), 0), count) if count > 0 else (0, 0)


def _claims(lost: int, worst: RankedIncident, run: Run) -> list[Claim]:
    name, cause = worst.step_name, worst.cause
    reason = worst.detail if worst.detail in wording.WAITS else _HOST_WAITS.get(cause)
    if reason:
        return [Claim(Selection(name=name, outcome=cause, part=host_wait(reason)), lost, worst.rank)]
    # The time is in the phases in which these steps exceed usual ones.
    excess = total(
        {phase: time - row.steps * usual.means(usual.phases_ns).get(phase, 0)}
        for process in run.by_rank[worst.rank]
        for row in _rows(process, name, cause)
        for usual in [process.usual[name]]
        for phase, time in without_pauses(row.phases_ns).items()
    )
    return spread(lost, Selection(name=name, outcome=cause, part=OWN), excess, worst.rank)
