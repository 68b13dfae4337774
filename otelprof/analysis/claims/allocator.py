"""Gives each moment of a run to at most one finding, and puts the findings in order. It knows no kind."""

import functools
from collections.abc import Callable

from msgspec import structs

from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.claims.selection import intersection, narrowness, time_in
from otelprof.tables.rows import grouped
from otelprof.tables.run import Run
from otelprof.tables.site import NO_SITE

# Jobs run for about this long, so what would end one later is no emergency.
_WEEK_NS = 7 * 86_400 * 10**9
_Measure = Callable[[Selection, int], float]


def allocate(candidates: list[Candidate], run: Run) -> list[Candidate]:
    """The narrower of two claims keeps what both want. A finding that loses over half is the other's symptom,
    and is dropped. The rest get their shares, and come most urgent first.
    """

    @functools.cache
    def measure(rows: Selection, rank: int) -> float:
        return sum(time_in(rows, process) for process in run.by_rank.get(rank, ()))

    included = {candidate.includes for candidate in candidates}
    candidates = [found for found in candidates if (found.kind, found.subject) not in included]
    kept: list[Candidate] = []
    whole_ns = free_ns = run.time_ns + _time_outside_steps(candidates)
    for candidate in sorted(candidates, key=_precedence, reverse=True):
        if not candidate.claims:
            kept.append(candidate)
            continue
        rivals = [other for other in kept if not candidate.group or other.group != candidate.group]
        claims = [_less_what_is_taken(claim, rivals, measure) for claim in candidate.claims]
        left = structs.replace(candidate, claims=claims)
        saved_ns = min(left.claimed_ns, free_ns)
        if saved_ns >= max(min(candidate.claimed_ns, whole_ns) / 2, candidate.least_ns):
            free_ns -= saved_ns
            left = left.scaled(saved_ns / left.claimed_ns) if left.claimed_ns else left
            kept.append(structs.replace(left, share=saved_ns / whole_ns))
    return sorted(kept, key=_urgency)


def _time_outside_steps(candidates: list[Candidate]) -> float:
    """Findings that claim the same part of the run count it once."""
    by_part = grouped(
        (candidate for candidate in candidates if candidate.outside_steps_ns),
        lambda candidate: candidate.claims[0].rows.part,
    )
    time_ns = 0.0
    for of_one_part in by_part.values():
        time_ns += max(candidate.outside_steps_ns for candidate in of_one_part)
    return time_ns


def _precedence(candidate: Candidate) -> tuple[object, ...]:
    """Of two that are as narrow, the one that explains more comes first. Names settle a tie."""
    narrowest = max((narrowness(claim.rows) for claim in candidate.claims), default=())
    return narrowest, candidate.claimed_ns, candidate.step_name, candidate.subject


def _less_what_is_taken(claim: Claim, kept: list[Candidate], measure: _Measure) -> Claim:
    taken_ns = 0.0
    for other in kept:
        overlaps = (_wanted_by_both(claim, theirs, measure) for theirs in (*other.claims, *other.mirrors))
        taken_ns += min(sum(overlaps), other.claimed_ns)
    return structs.replace(claim, time_ns=max(claim.time_ns - taken_ns, 0))


def _wanted_by_both(one: Claim, other: Claim, measure: _Measure) -> float:
    if (common := intersection(one.rows, other.rows)) is None:
        return 0
    return min(_wanted_within(common, one, measure), _wanted_within(common, other, measure))


def _wanted_within(common: Selection, claim: Claim, measure: _Measure) -> float:
    """A claim is spread over its steps as their time is. Within a step it may all lie in the common rows."""
    rows = claim.rows
    in_common_steps = structs.replace(rows, name=common.name, steps=common.steps, outcome=common.outcome)
    # Stack samples miss a function in a trace file, and the forward lines of a backward pass.
    if not measure(rows, claim.rank):
        rows = structs.replace(rows, function=NO_SITE)
        in_common_steps = structs.replace(in_common_steps, function=NO_SITE)
    if not (whole := measure(rows, claim.rank)):
        return claim.time_ns
    wanted = claim.time_ns * measure(in_common_steps, claim.rank) / whole
    room = measure(common, claim.rank) or measure(structs.replace(common, function=NO_SITE), claim.rank)
    return min(wanted, room)


def _urgency(candidate: Candidate) -> tuple[float, float]:
    if candidate.ends_run_in_ns is not None and candidate.ends_run_in_ns < _WEEK_NS:
        return 0, candidate.ends_run_in_ns
    if candidate.share is None:
        # Findings with no share rank below those over 50 %, since they cannot save more than the rest.
        return (4, 0) if candidate.is_minor else (2, 0)
    return 1 if candidate.share > 0.5 else 3, -candidate.share
