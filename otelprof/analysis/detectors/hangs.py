"""`mismatch`, and `stalled` where the collectives say more than any rank's own report does."""

from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors.waiting import Made, Waits
from otelprof.analysis.wording import format_bytes, ranks_called
from otelprof.tables.collectives import PAIRWISE, ranks_in
from otelprof.tables.process import Process
from otelprof.tables.site import NO_SITE

_SHOWN = 3
_ALONE = {"eval": "evaluating", "checkpoint": "saving a checkpoint"}


def called(made: Made, with_site: bool = True) -> str:
    call, size = made.call, f"{made.call.dtype.removeprefix('c10::').lower()} {made.call.sizes}"
    return (
        call.kind
        + (f" of {format_bytes(call.bytes)} ({size})" if call.bytes else "")
        + (f" at {call.site}" if call.site and with_site else "")
        + (f" while {_ALONE[call.phase]}" if call.phase in _ALONE else "")
    )


def in_group(made: Made) -> str:
    members = ranks_in(made.group.members)
    return made.group.title + f" ({ranks_called(members)})" * (
        bool(members) and made.group.description != "default_pg"
    )


def where_they_wait(waits: Waits, ranks: list[int]) -> str:
    """A sentence on the collective in which most others wait for these."""
    direct = [waits.inside[rank] for rank, awaited in waits.awaited.items() if not awaited.isdisjoint(ranks)]
    direct.sort(key=lambda each: each.call.kind in PAIRWISE)
    if not direct:
        return ""
    alike = [
        each.rank
        for each in direct
        if (each.group.key, each.call.sequence) == (direct[0].group.key, direct[0].call.sequence)
    ]
    return (
        f" {ranks_called(alike).capitalize()} wait{'s' * (len(alike) == 1)} in {called(direct[0])}, in "
        f"{in_group(direct[0])}."
    )


def mismatch(waits: Waits, processes: dict[int, Process]) -> Candidate | None:
    if sides := waits.disagreement():
        return _disagreement(waits, sides, processes)
    return _cycle(waits, cycle, processes) if (cycle := waits.cycle()) else None


def _disagreement(waits: Waits, sides: list[list[Made]], processes: dict[int, Process]) -> Candidate:
    calls = [each for side in sides for each in side]
    odd = _odd_ones(waits, calls, sides[0] if len(sides[0]) > len(sides[1]) else [])
    first = next(each for each in calls if each.rank in odd)
    own = next(side for side in sides if first in side)
    other = next(side for side in sides if side is not own)
    title = (
        f"{ranks_called([each.rank for each in own]).capitalize()} called {called(first)}, where "
        f"{ranks_called([each.rank for each in other])} called {called(other[0])}. "
        f"That was call {first.call.sequence:,} of {in_group(first)}."
    )
    if first.call.phase in _ALONE:
        advice = "Do that on every rank, or without collectives: call model.module and not the DDP wrapper."
    elif first.call.kind == other[0].call.kind:
        advice = (
            "Give that collective the same shape and type on every rank: pad it, or exchange the sizes first."
        )
    elif first.call.kind == "barrier":
        title += f" Rank {first.rank} is one {other[0].call.kind} behind."
        advice = (
            "It has skipped one, or had fewer batches. Skip on all ranks or none, and use "
            "drop_last=True or DDP's join()."
        )
    else:
        advice = (
            "Make every rank call the same collectives in the same order. Look for a branch that depends "
            "on data or on the rank."
        )
    return _found(title, advice, odd, first, processes)


def _odd_ones(waits: Waits, calls: list[Made], majority: list[Made]) -> list[int]:
    ranks = sorted({each.rank for each in calls})
    for rule in (
        lambda: [each.rank for each in calls if each.call.phase in _ALONE],
        lambda: set(ranks).difference(each.rank for each in majority),
        lambda: waits.off_their_routine(ranks),
    ):
        if 0 < len(odd := rule()) < len(ranks):
            return sorted(odd)
    return ranks


def _cycle(waits: Waits, cycle: list[int], processes: dict[int, Process]) -> Candidate:
    odd = _odd_ones(waits, [waits.inside[rank] for rank in cycle], [])
    first = waits.inside[odd[0]]
    title = (
        f"Ranks wait for each other in different collectives. Rank {first.rank} is in {called(first)}, in "
        f"{in_group(first)}"
    )
    if len(odd) < len(cycle) and (usual := waits.left_out_by(first.rank)):
        title += f", and has left out or put off its usual {called(usual)}, in {in_group(usual)}"
    return _found(
        f"{title}.{where_they_wait(waits, odd[:1])}",
        "Make every rank call the same collectives in the same order. Look for a branch that depends on "
        "data or on the rank.",
        odd,
        first,
        processes,
    )


def _found(title: str, advice: str, ranks: list[int], made: Made, processes: dict[int, Process]) -> Candidate:
    own = [each for each in processes[made.rank].incidents if each.kind != "slow"]
    handling = next((each.handling for each in own if each.handling), "")
    others = (each for process in processes.values() for each in process.incidents if each.kind != "slow")
    evidence = next((each for each in (*reversed(own), *others) if each.trace_id), None)
    return Candidate(
        kind="mismatch",
        title=title + f" Rank {made.rank} was handling {handling}." * bool(handling),
        advice="Mend that exception, and call no collective in the code that cleans up after it."
        if handling
        else advice,
        steps=None if made.call.step is None else (made.call.step, made.call.step),
        ranks=ranks,
        trace_id=evidence.trace_id if evidence else None,
        subject=made.call.kind,
        site=made.call.site or None,
        interval_unix_ns=evidence.interval if evidence else None,
    )


def without_report(waits: Waits, processes: dict[int, Process]) -> Candidate | None:
    """The ranks that are waited for have reported nothing wrong themselves."""
    if not waits.roots:
        return _all_inside(waits, processes)
    doing: dict[str, list[int]] = {}
    for rank in waits.roots:
        doing.setdefault(_doing(waits, rank, processes.get(rank), processes), []).append(rank)
    states = "".join(
        f" {ranks_called(ranks).capitalize()}: {what}." for what, ranks in list(doing.items())[:_SHOWN]
    )
    first, call = processes.get(waits.roots[0]), next(iter(waits.inside.values())).call
    site = first.open_step.site if first and first.open_step else NO_SITE
    is_saving = first is not None and first.pause in _ALONE
    return Candidate(
        kind="stalled",
        title="The job hangs, waiting for "
        f"{ranks_called(waits.roots)}.{states}{where_they_wait(waits, waits.roots)}",
        advice="Do that on every rank, or give the group a timeout that outlasts it."
        if is_saving
        else f"Read the logs of {ranks_called(waits.roots)}, and look there for a stuck thread, a GPU "
        f"error or a lost host.",
        steps=None if call.step is None else (call.step, call.step),
        ranks=waits.roots,
        site=site or None,
    )


def _doing(waits: Waits, rank: int, process: Process | None, processes: dict[int, Process]) -> str:
    if process is None:
        return f"no {'dump' if next(iter(processes.values())).source == 'dump' else 'summary'} was left here"
    if made := waits.inside.get(rank):
        return f"{called(made)} has not finished, though the rest of its group has done its part"
    last = process.trail.calls[-1].site if process.trail.calls else NO_SITE
    if process.open_step and process.open_step.site:
        return f"{_ALONE.get(process.pause, 'last seen')} at {process.open_step.site}, in no collective"
    return "in no collective" + f", since the one at {last}" * bool(last)


def _all_inside(waits: Waits, processes: dict[int, Process]) -> Candidate | None:
    made = next(iter(waits.inside.values()), None)
    if made is None or len(processes) < 2:
        return None
    return Candidate(
        kind="stalled",
        title=f"Every rank of {in_group(made)} has entered {called(made)}, and it has not finished.",
        advice="No rank is absent, so look at the network and the devices. "
        "NCCL_DEBUG=INFO logs each connection.",
        steps=None if made.call.step is None else (made.call.step, made.call.step),
        subject="collective",
        site=made.call.site or None,
    )
