"""Makes one finding of what several processes have each found. Only time on the critical path is claimed."""

from collections import Counter, defaultdict

from msgspec import structs

from otelprof.analysis.claims.candidate import Candidate, Selection
from otelprof.analysis.claims.selection import time_in
from otelprof.tables.process import Process
from otelprof.tables.run import Run

# The rollups of this many ranks are read. Those that wait least over the whole run limit a gain most.
_COMPARED_RANKS = 16


def across_processes(found: list[tuple[Process, Candidate]], run: Run) -> list[Candidate]:
    alike: dict[tuple[object, ...], list[tuple[Process, Candidate]]] = defaultdict(list)
    earlier: Counter[tuple[object, ...]] = Counter()
    for process, candidate in found:
        # A function's subject is its short name, which functions in other folders may share.
        is_function = candidate.site and candidate.subject == str(candidate.site.whole_function)
        file = candidate.site.file if candidate.site and is_function else ""
        key = candidate.kind, candidate.step_name, candidate.subject, file
        # One process may find the same again in later steps. The second of each process then join, and so on.
        if candidate.steps:
            earlier[id(process), key] += 1
        alike[key, earlier[id(process), key] if candidate.steps else 0].append((process, candidate))
    candidates = (_as_one(group, run) for group in alike.values())
    return [candidate for candidate in candidates if candidate]


def _as_one(group: list[tuple[Process, Candidate]], run: Run) -> Candidate | None:
    # A process's devices run side by side, and so do ranks. The processes of one rank add up.
    by_process: dict[tuple[int, int], float] = defaultdict(float)
    for process, candidate in group:
        key = process.rank, id(process)
        by_process[key] = max(by_process[key], candidate.claimed_ns)
    by_rank: dict[int, float] = defaultdict(float)
    for (rank, _), time in by_process.items():
        by_rank[rank] += time
    process, worst = max(group, key=lambda each: (by_rank[each[0].rank], each[1].claimed_ns))

    if worst.claimed_ns:
        saved_ns = _saved_by_all(by_rank, worst, run)
        if saved_ns < by_rank[process.rank] / 4:
            return None
        # The title's figures are those of one process, and the rank's others are like it.
        stated_ns = worst.stated_ns and worst.stated_ns * by_rank[process.rank] / worst.claimed_ns
        worst = structs.replace(worst.scaled(saved_ns / worst.claimed_ns), stated_ns=stated_ns)
        if worst.gain_of:
            steps = sum(each.gain_of[0] for own, each in group if each.gain_of and own.rank == process.rank)
            worst.gain_of = steps, worst.gain_of[1]
    where = ""
    if len(by_rank) < len(run.by_rank):
        more = f", and {len(by_rank) - 1:,} more" if len(by_rank) > 1 else ""
        where = f" That is on rank {process.rank}{more}."
    return structs.replace(worst, title=worst.title + where, ranks=sorted(by_rank))


def _saved_by_all(by_rank: dict[int, float], worst: Candidate, run: Run) -> float:
    """Steps shorten by no more than any rank can spare: what it saves, and what it waits for others."""
    most = max(by_rank.values())
    if len(run.by_rank) == 1:
        return most
    largest = max(worst.claims, key=lambda claim: claim.time_ns).rows
    if largest.phases == ("collective",):
        # Waiting is no work. Only what every rank has of it is a cost of its own.
        return min(by_rank.get(rank, 0) for rank in run.by_rank)
    waiting = _waiting(Selection(name=largest.name, phases=("collective",)), list(run.by_rank), run)
    if not any(waiting.values()):
        return most
    if largest.steps:
        limiting = sorted(waiting, key=lambda rank: by_rank.get(rank, 0) + waiting[rank])[:_COMPARED_RANKS]
        ranks = list(dict.fromkeys([*limiting, max(by_rank, key=by_rank.__getitem__)]))
        # A rank that is ahead waits in its next step.
        steps = largest.steps[0], largest.steps[1] + 1
        waiting = _waiting(Selection(name=largest.name, steps=steps, phases=("collective",)), ranks, run)
    transfer_ns = min(waiting.values())
    return min(most, *(by_rank.get(rank, 0) + time - transfer_ns for rank, time in waiting.items()))


def _waiting(rows: Selection, ranks: list[int], run: Run) -> dict[int, float]:
    """A rank with no steps of that name takes no part in them."""
    return {
        rank: sum(time_in(rows, process) for process in run.by_rank[rank])
        for rank in ranks
        if not rows.name or any(rows.name in process.steps for process in run.by_rank[rank])
    }
