"""Sets a run's findings against each other, so that no time is claimed twice, and puts them in order."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import structs

from otelprof.core import log
from otelprof.findings import kinds, ranks, transfers, wording
from otelprof.findings.joined import joined
from otelprof.findings.wording import WAITS
from otelprof.model.finding import Found
from otelprof.model.report import Report
from otelprof.model.run import Process, Run
from otelprof.model.site import function_of

# Jobs run for about this long, so what would end one later is no emergency.
_WEEK_NS = 7 * 86_400 * 10**9
_Subject = TypeVar("_Subject")


def found_by(rules: Iterable[Callable[[_Subject], Iterable[Found]]], subject: _Subject) -> list[Found]:
    """A fault in one rule costs only that rule's findings."""
    findings = []
    for rule in rules:
        with log.contained(f"the finding rule {rule.__module__.rpartition('.')[2]}"):
            findings += list(rule(subject))
    return findings


def of_run(run: Run) -> list[Found]:
    alike: dict[tuple[str, str, str], list[tuple[Process, Found]]] = defaultdict(list)
    for process in run.processes:
        for found in [*found_by(kinds.OF_PROCESS, process), *process.history_findings]:
            alike[found.kind + "+" * bool(found.steps), found.name, found.subject].append((process, found))
    loads = ranks.loads(run)
    merged = (_merged(group, run, loads) for group in alike.values())
    return settled([*filter(None, merged), *found_by(kinds.OF_RUN, run)])


def of_report(report: Report) -> list[Found]:
    """What one process knows by itself."""
    process = report.as_process(report.identity.service, report.ended_normally)
    return of_run(Run([process], is_whole=False))


def _merged(group: list[tuple[Process, Found]], run: Run, loads: dict[int, float]) -> Found | None:
    shares: dict[int, float] = defaultdict(float)
    for process, found in group:
        shares[process.rank] += (found.share or 0) * process.time_ns / run.time_ns
    if group[0][1].kind == "exposed_communication" and len(run.by_rank) > 1:
        return _without_waiting(group, run)
    process, worst = max(group, key=lambda each: (shares[each[0].rank], each[1].share or 0))
    share = shares[process.rank]
    # A rank that then waits for the others gains nothing. A cost that comes in bursts holds them all up.
    if loads and worst.share and worst.place != "collective" and worst.kind != "periodic":
        others = statistics.median(
            load - shares.get(rank, 0) for rank, load in loads.items() if rank != process.rank
        )
        if (share := min(share, loads.get(process.rank, 1) - others)) < shares[process.rank] / 4:
            return None
    more = f", and {len(shares) - 1:,} more" if len(shares) > 1 else ""
    where = f" That is on rank {process.rank}{more}." if len(shares) < len(run.by_rank) else ""
    return structs.replace(
        worst, title=worst.title + where, ranks=sorted(shares), share=worst.share and share
    )


def _without_waiting(group: list[tuple[Process, Found]], run: Run) -> Found | None:
    """The rank that waits least shows what the transfers cost. The rest is some rank's lateness."""
    process, least = min(group, key=lambda each: each[1].share or 0)
    steps, transfer = joined(run), [each.transfer_ns_per_step for each in transfers.figures(run)]
    # A pipeline's stages wait for each other by design.
    if len({each.rank for each, _ in group}) < len(run.by_rank) or (steps and steps.is_pipeline):
        return None
    measured = (
        steps.count * sum(filter(None, transfer)) / run.time_ns if steps and transfer and all(transfer) else 1
    )
    if measured < (least.share or 0) / 2:
        return None
    title = f"{least.title} That is on rank {process.rank}, which waits least."
    advice = wording.ADVICE["transfer"]
    return structs.replace(least, title=title, advice=advice, ranks=sorted(run.by_rank), place="transfer")


def settled(found: list[Found]) -> list[Found]:
    """The more specific of two findings keeps the time that both claim. One that loses half is dropped."""
    kept: list[Found] = []
    for each in sorted(found, key=_specificity):
        if each.share:
            free = 1 - sum(other.share or 0 for other in kept)
            left = min(each.share - sum(_overlap(other, each) for other in kept), free)
            if left < min(each.share, 1) / 2:
                continue
            each = structs.replace(each, share=left)
        kept.append(each)
    return sorted(kept, key=_urgency)


def _specificity(found: Found) -> tuple[object, ...]:
    # What has lasted from the start says less than what began at a known step.
    kind = "regression" if found.kind == "host" and found.steps else found.kind
    place = kinds.KINDS.index(kind) if kind in kinds.KINDS else len(kinds.KINDS)
    # Waiting for other ranks is only ever a sign of something else.
    is_sign = found.place == "collective"
    return is_sign, place, -(found.share or 0), found.name, found.subject


def _overlap(kept: Found, other: Found) -> float:
    def agree(one: str | None, another: str | None) -> bool:
        return not one or not another or one == another

    # Remedies have been set against each other op by op.
    if kept.kind == other.kind == "waste":
        return 0
    if kept.kind == "compile":
        has_slowed = kept.subject == "recompile_limit" and other.kind == "regression"
        is_its_doing = other.place == "compile" or other.subject == "compile" or has_slowed
        return (kept.share or 0) * bool(is_its_doing)
    is_same_place = (
        kept.place == other.place
        if WAITS.keys() & {kept.place, other.place}
        else agree(kept.place, other.place)
    )
    is_same_place &= agree(kept.site and function_of(kept.site), other.site and function_of(other.site))
    waits_for_it = other.place == "collective" and (
        kept.ranks != other.ranks or kept.kind in kinds.OF_ALL_RANKS
    )
    # Whatever a late rank does more is why it is late.
    is_same_place |= (
        kept.kind == "late_rank"
        and other.kind in ("regression", "slow_steps")
        and set(other.ranks) <= set(kept.ranks)
    )
    # A rank that is ahead waits in its next step.
    are_apart = (
        kept.steps
        and other.steps
        and max(kept.steps[0] - other.steps[1], other.steps[0] - kept.steps[1]) > waits_for_it
    )
    is_same_steps = not are_apart and agree(kept.name, other.name) and agree(kept.outcome, other.outcome)
    if not (is_same_steps and (is_same_place or waits_for_it)):
        return 0
    # A cost that many steps have is only in small part in a few of them.
    return (kept.share or 0) * (min(other.count / kept.count, 1) if other.count and kept.count else 1)


def _urgency(found: Found) -> tuple[float, float]:
    if found.ends_run_in_ns is not None and found.ends_run_in_ns < _WEEK_NS:
        return 0, found.ends_run_in_ns
    if found.share is None:
        # It cannot save more than one that saves half of the run, but may save more than any other.
        return (2, 0) if found.kind not in ("memory_growth", "memory_peak", "compile") else (4, 0)
    return 1 if found.share > 0.5 else 3, -found.share
