"""`failed`, `died` and `stalled`: which rank went wrong first. One that only waited for it is not named."""

from collections.abc import Iterator, Set

from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.detectors import hangs, loading, out_of_memory, start_up
from otelprof.analysis.detectors.waiting import Waits
from otelprof.analysis.wording import duration, step_called
from otelprof.tables.incidents import Incident
from otelprof.tables.process import Process
from otelprof.tables.run import Run

_KINDS = {"error": "failed", "died": "died", "stalled": "stalled"}
_ADVICE = {
    "died": "Read the end of its log, and its host's. Steps up to half a second before are counted here.",
    "stalled": "Its trace holds every thread's Python stack.",
    "error": "Its trace holds the traceback, and what ran before it.",
}
_MAX_ATTEMPTS = 4
_UNEVEN = "Give every rank the same number of batches, with drop_last=True or DDP's join()."
_SHOWN_RANKS = 3


def find(run: Run) -> Iterator[Candidate]:
    """Each attempt of a run that torchrun has restarted ends for its own reason. The latest comes first."""
    attempts = sorted({process.attempt for process in run.processes}, reverse=True)
    for attempt in attempts[:_MAX_ATTEMPTS]:
        processes = [each for each in run.processes if each.attempt == attempt]
        troubles = (incident for process in processes for incident in process.incidents)
        is_awaited = any(incident.kind in _KINDS and not incident.after_loop for incident in troubles)
        found = [
            (process, incident)
            for process in processes
            for incident in process.incidents
            if incident.kind in _KINDS and not _was_last_work(process, incident, is_awaited)
        ]
        survived = [pair for pair in found if _was_survived(*pair)]
        endings = list(_ending(run, processes, [pair for pair in found if not _was_survived(*pair)]))
        for finding in endings:
            finding.ends_run_in_ns = 0
        errors, stalls = (
            [pair for pair in survived if pair[1].kind == kind] for kind in ("error", "stalled")
        )
        if stalls and any(start_up.find(run)):
            # That finding has this time, and says what took it.
            stalls = [pair for pair in stalls if not _was_in_start_up(*pair)]
        for finding in (
            *endings,
            *_failed_requests(processes, errors),
            *_passed_stalls(processes, stalls),
        ):
            if attempt != attempts[0]:
                finding.title += f" That was attempt {attempt}, after which the job was restarted."
            yield finding


def _ending(run: Run, processes: list[Process], found: list[tuple[Process, Incident]]) -> Iterator[Candidate]:
    is_dump = run.first.source == "dump"
    if not (
        run.is_whole
        and run.world_size > 1
        and (found or is_dump)
        and any(each.trail.calls for each in processes)
    ):
        yield from _first_to_go_wrong(processes, found)
        return
    by_rank = {each.rank: each for each in processes}
    waiting = {process.rank for process, each in found if _only_waited(process, each)}
    waits = Waits(processes, set(by_rank) if is_dump else waiting)
    # A rank that raised or was killed by itself has explained the rest, whatever those did next.
    own = [
        (process, each)
        for process, each in found
        if not _only_waited(process, each) and not _was_told_to_stop(each)
    ]
    ends = [
        (process, each) for process, each in own if each.kind != "stalled" and process.rank not in waiting
    ]
    has_ended = any(process.rank not in waits.inside or each.signal == "SIGKILL" for process, each in ends)
    if not has_ended and (odd := hangs.mismatch(waits, by_rank)):
        yield odd
    elif has_ended or any(process.rank in waits.roots for process, _ in own) or (ends and not waits.roots):
        yield from _first_to_go_wrong(processes, found, waits=waits)
    elif gone := _left_early(
        processes, waits.awaited.keys() | waiting, min((each.number for _, each in found), default=0)
    ):
        yield gone
    elif hang := hangs.without_report(waits, by_rank):
        yield hang
    else:
        yield from _first_to_go_wrong(processes, found)


def _was_last_work(process: Process, incident: Incident, is_awaited: bool) -> bool:
    """A job that fell silent after its loop, and then ended normally, was only finishing.

    Other ranks may have been waiting for it, and its stall then explains theirs.
    """
    is_last = process.last_step_unix_ns <= incident.end_unix_ns
    return (
        incident.after_loop
        and is_last
        and process.finished
        and not incident.waits_for_ranks
        and not is_awaited
    )


def _was_in_start_up(process: Process, incident: Incident) -> bool:
    first_steps = (row for row in process.overall if row.outcome == "start_up")
    return any((row.name, row.number) == (incident.step_name, incident.number) for row in first_steps)


def _was_told_to_stop(incident: Incident) -> bool:
    return incident.signal == "SIGTERM"


def _passed_stalls(processes: list[Process], stalls: list[tuple[Process, Incident]]) -> Iterator[Candidate]:
    """They cost their time, like any slow step. One step may have stalled on many ranks."""
    steps = {(each.step_name, each.number): 0 for _, each in stalls}
    for each in (each for process in processes for each in process.incidents):
        if (key := (each.step_name, each.number)) in steps:
            steps[key] = max(steps[key], each.duration_ns - each.usual_ns)
    worst = max(steps, key=steps.__getitem__, default=None)
    for found in _first_to_go_wrong(
        processes, [pair for pair in stalls if (pair[1].step_name, pair[1].number) == worst], False
    ):
        lost = sum(steps.values())
        found.title += (
            f" The job then went on. {'That' if len(steps) == 1 else f'{len(steps):,} stalls'} lost "
            f"{duration(lost)}."
        )
        found.claims = [
            Claim(Selection(name=name, steps=(number, number), part=()), time, found.ranks[0])
            for (name, number), time in steps.items()
        ]
        found.steps = min(number for _, number in steps), max(number for _, number in steps)
        yield found


def _first_to_go_wrong(
    processes: list[Process],
    found: list[tuple[Process, Incident]],
    has_ended: bool = True,
    waits: Waits | None = None,
) -> Iterator[Candidate]:
    if not found:
        return
    many_ranks = len({process.rank for process in processes}) > 1

    def only_waited(process: Process, incident: Incident) -> bool:
        """A host that has launched a collective on its device stalls at some later line."""
        is_behind_one = waits is not None and incident.kind == "stalled" and process.rank in waits.awaited
        return is_behind_one or _only_waited(process, incident)

    waiting = [(process, each) for process, each in found if only_waited(process, each)]
    waiters = {process.rank for process, _ in waiting}
    # A launcher kills the ranks that are left, so the death of one that waited says nothing either.
    own = [
        (process, each)
        for process, each in found
        if not only_waited(process, each) and not (each.kind == "died" and process.rank in waiters)
    ]
    if (
        has_ended
        and waiting
        and not any(_ended_it(*pair) for pair in own)
        and (gone := _left_early(processes, waiters, min(each.number for _, each in waiting)))
    ):
        yield gone
        return
    process, incident = min(
        own or waiting or found,
        key=lambda pair: (
            not _ended_it(*pair),
            many_ranks and _was_told_to_stop(pair[1]),
            _began_at(*pair),
        ),
    )
    error = _error_after_stall(incident, [each for owner, each in own if owner is process])
    finding = _describe(process, error or incident, many_ranks, bool(waiters - {process.rank}))
    if error:
        finding.title += f" Before that it had stalled: {incident.explanation.rstrip('.')}."
    if incident.workers:
        stacks, finding.advice = loading.at_stall(incident)
        finding.title, finding.site = finding.title + stacks, incident.workers[0].site
    if waits and finding.kind == "stalled" and process.rank in waits.roots:
        finding.ranks = waits.roots
        sites = {owner.rank: each.site for owner, each in own if each.site}
        for rank in [each for each in waits.roots if each != process.rank][:_SHOWN_RANKS]:
            finding.title += (
                f" Rank {rank} is waited for too{f', at {sites[rank]}' if rank in sites else ''}."
            )
        finding.title += hangs.where_they_wait(waits, waits.roots)
    if own and (others := len(waiters - {*finding.ranks})):
        finding.title += f" {others:,} other rank{'s' * (others > 1)} only waited for it."
    elif not own and process.world_size > 1:
        finding.advice = (
            "It only waited for another rank. Look for one that is stuck, has failed or has gone."
        )
    yield finding


def _error_after_stall(incident: Incident, incidents: list[Incident]) -> Incident | None:
    """If `incident` is a stall, the exception that then ended its step, as when a read times out."""
    if incident.kind != "stalled":
        return None
    wanted = ("error", incident.step_name, incident.number)
    return next((each for each in incidents if (each.kind, each.step_name, each.number) == wanted), None)


def _was_survived(process: Process, incident: Incident) -> bool:
    if process.last_step_unix_ns <= incident.end_unix_ns:
        return False
    if incident.kind == "error":
        return incident.step_name not in ("train", "window") and process.world_size == 1
    ends = (each for each in process.incidents if each.kind in ("error", "died"))
    was_last = any((each.step_name, each.number) == (incident.step_name, incident.number) for each in ends)
    return incident.kind == "stalled" and not was_last and not _is_open(process, incident)


def _failed_requests(processes: list[Process], failed: list[tuple[Process, Incident]]) -> Iterator[Candidate]:
    for name in sorted({incident.step_name for _, incident in failed}):
        own = [pair for pair in failed if pair[1].step_name == name]
        finding = _describe(*max(own, key=lambda pair: pair[1].end_unix_ns), False, False)
        having = [process for process in processes if name in process.steps]
        steps = max(sum(process.steps[name].steps for process in having), len(own))
        # Only the latest incidents are stored.
        rows = (row for process in having for row in process.rows_by_name[name] if row.outcome == "failed")
        count = max(sum(row.steps for row in rows), len(own))
        finding.title += f" {count:,} of {steps:,} {name} steps failed, and the process went on."
        yield finding


def _is_open(process: Process, incident: Incident) -> bool:
    step = process.open_step
    return step is not None and (step.name, step.number) == (incident.step_name, incident.number)


def _only_waited(process: Process, incident: Incident) -> bool:
    if process.world_size == 1:
        return False
    last = process.trail.calls[-1] if process.trail.calls else None
    # Others may fail with it, as DDP's buckets do.
    lost_peer = last is not None and any(
        each.state == "failed" and each.step == last.step for each in process.trail.calls
    )
    if incident.kind == "error":
        return (
            lost_peer or incident.waits_for_ranks or incident.error_type.rpartition(".")[2].startswith("Dist")
        )
    step = process.open_step if _is_open(process, incident) else None
    if step and step.handling:
        return lost_peer or (last is None and step.waits_for_ranks)
    # Any rank spends some time in collectives, so that a rank died in one says nothing.
    return incident.kind == "stalled" and (incident.waits_for_ranks or bool(step and step.waits_for_ranks))


def _ended_it(process: Process, incident: Incident) -> bool:
    """The process took no step after it."""
    return incident.kind == "died" or _is_open(process, incident) or incident.number >= process.last_number


def _began_at(process: Process, incident: Incident) -> int:
    return incident.end_unix_ns - (incident.duration_ns if incident.kind == "stalled" else 0)


def _left_early(processes: list[Process], waiters: Set[int], awaited: int) -> Candidate | None:
    left = [
        each
        for each in processes
        if each.rank not in waiters and each.finished and each.last_number < awaited and each.steps
    ]
    if not left:
        return None
    first = min(left, key=lambda process: (process.last_number, process.last_step_unix_ns))
    return Candidate(
        kind="failed",
        title=f"Rank {first.rank} left its loop after step {first.last_number} with no error, "
        "as when it runs out of batches, and the others waited for it.",
        advice=_UNEVEN,
        steps=(first.last_number, first.last_number),
        ranks=[first.rank],
    )


def _describe(process: Process, incident: Incident, many_ranks: bool, is_awaited: bool) -> Candidate:
    kind, advice = _KINDS[incident.kind], _ADVICE[incident.kind]
    step = process.open_step if _is_open(process, incident) else None
    which = step_called(incident.step_name, incident.number)
    where = f" on rank {process.rank}" if many_ranks else ""
    explanation = incident.explanation.rstrip(".")
    if step and step.handling and incident.kind != "error":
        kind, advice = (
            "failed",
            "Mend that exception. The code that cleans up after it kept it from being printed.",
        )
        then = "hung" if process.finished or process.stalled else "died"
        title = f"{which} failed{where}: {step.handling}. It then {then} at {step.site}."
    elif incident.out_of_batches and is_awaited:
        advice = _UNEVEN
        title = f"Rank {process.rank} ran out of batches after step {incident.number - 1}"
        title += f", and went on to {incident.site}." if incident.site else "."
    elif incident.kind == "died":
        title = f"{f'Rank {process.rank}' if many_ranks else 'The process'} {explanation}."
        title += f" It was last seen at {step.site}." if step and step.site else ""
        title += start_up.so_far(process)
    else:
        raised = f", raised at {incident.site}" if incident.site and incident.kind == "error" else ""
        title = f"{which} {kind}{where}: {explanation}{raised}."
    site, includes = incident.site or (step.site if step else None) or None, None
    if reason := out_of_memory.explain(process, incident):
        title, advice, site = title + reason.text, reason.advice, reason.site or site
        includes = ("memory_growth", reason.has_grown) if reason.has_grown else None
    return Candidate(
        kind=kind,
        title=title,
        advice=advice,
        steps=(incident.number, incident.number),
        ranks=[process.rank],
        trace_id=incident.trace_id or None,
        subject="collective" if _only_waited(process, incident) else incident.error_type or incident.phase,
        site=site,
        interval_unix_ns=incident.interval,
        step_name=incident.step_name,
        includes=includes,
    )
