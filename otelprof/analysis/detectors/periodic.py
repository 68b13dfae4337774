"""`periodic`: a cost that recurs every Nth step, every T seconds, or at the start of each epoch."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from otelprof.analysis import wording, workers
from otelprof.analysis.claims.candidate import Candidate, Selection
from otelprof.analysis.detectors.growth import Growth, rises_from_work
from otelprof.analysis.wording import duration
from otelprof.tables.merging import merged
from otelprof.tables.process import Process
from otelprof.tables.rows import Row

_LEAST_SHARE = 0.05
_LEAST_TIMES = 4
_LEAST_EXCESS_NS = 3_000_000
# Of the places at which a period says that a long step should come.
_LEAST_HITS = 0.8


def find(process: Process) -> Iterator[Candidate]:
    for name in process.rows_by_name:
        if name != "window":
            yield from _long_steps(name, process)


def _long_steps(name: str, process: Process) -> Iterator[Candidate]:
    recent = process.tables.recent(name)
    wall = sum(row.wall_ns for row in recent)
    if len(recent) < 3 * _LEAST_TIMES:
        return
    # Steps of other kinds are longer by design.
    ((kind, _),) = Counter(row.kind for row in recent).most_common(1)
    rows = [row for row in recent if row.kind == kind]
    # Up to half of the steps may be the long ones, so only the shorter half says what is usual.
    times = sorted(map(_own_time, rows))
    usual, low = times[len(times) * 2 // 5], times[len(times) // 10]
    limit = usual + max(0.25 * usual, 6 * (usual - low), _LEAST_EXCESS_NS)
    long = [row for row in rows if _own_time(row) > limit]
    when, recurring = (
        _each_epoch(rows, long) or _every_nth(rows, long) or _every_interval(long, usual) or ("", [])
    )
    cost = statistics.median(_own_time(row) - usual for row in recurring) if recurring else 0
    if cost * len(recurring) < _LEAST_SHARE * wall or not recurring:
        return
    others = [row for row in rows if _own_time(row) <= limit]
    sums = merged(others[-200:]), merged(recurring[-200:])
    growth = Growth.between(*sums)
    # Batches that are sorted or bucketed by size vary by design, and so do episodes and a prompt's pass.
    if growth.inputs or 2 * sum(rises_from_work(*sums).values()) > cost:
        return
    restarts_workers = all(row.epoch_workers for row in recurring) and growth.phase == "data"
    what, advice = (
        f"it spends {growth.describe()}",
        growth.advice(process, "Do that less often, or off the step's thread."),
    )
    if growth.phase == "data" and process.loader_workers:
        advice = wording.ADVICE["data"]
    if restarts_workers:
        what, advice = "the DataLoader starts its workers again", workers.on_restarted_workers(process)
    long_ns, short_ns = (statistics.median(row.time_ns for row in own) for own in (recurring, others))
    # The recent steps stand for all of their name.
    timed = [row for row in process.rows_by_name[name] if row.is_timed]
    lost = cost * len(recurring) * sum(row.wall_ns for row in timed) / wall
    first = (
        min((row.number for row in timed), default=0)
        if sum(row.steps for row in timed) > len(recent)
        else recurring[0].number
    )
    yield Candidate(
        kind="periodic",
        share_is_bound=True,
        title=f"{when} takes {duration(long_ns)} against a usual {duration(short_ns)}: {what}.",
        advice=advice,
        steps=(recurring[0].number, recurring[-1].number),
        subject=growth.subject,
        site=growth.site or None,
        step_name=name,
        claims=growth.claims(
            lost, Selection(name=name, steps=(first, max(row.number for row in recurring))), process.rank
        ),
    )


def _own_time(row: Row) -> int:
    """A host that keeps the job waiting may do so regularly, as a CPU quota does."""
    return row.time_ns - sum(time for reason, time in row.waits_ns.items() if reason != "gil")


def _each_epoch(rows: Sequence[Row], long: Sequence[Row]) -> tuple[str, list[Row]] | None:
    starts = sum(row.epoch_workers is not None for row in rows)
    hits = [row for row in long if row.epoch_workers is not None]
    return ("The first step of each epoch", hits) if len(hits) >= max(2, _LEAST_HITS * starts) else None


def _every_nth(rows: Sequence[Row], long: Sequence[Row]) -> tuple[str, list[Row]] | None:
    # A stray long step splits one gap in two, so gaps to the next few count as well.
    gaps = Counter(
        b.position - a.position for skip in (1, 2, 3) for a, b in zip(long, long[skip:], strict=False)
    )
    for period in sorted(gap for gap, _ in gaps.most_common(4) if gap > 1):
        ((place, _),) = Counter(row.position % period for row in long).most_common(1)
        hits = [row for row in long if row.position % period == place]
        since = [row for row in rows if row.position >= hits[0].position]
        places = sum(row.position % period == place for row in since)
        elsewhere = sum(row.position >= hits[0].position for row in long) - len(hits)
        if len(hits) >= max(_LEAST_TIMES, _LEAST_HITS * places) and elsewhere < 0.25 * (len(since) - places):
            return f"One step in {period}", hits
    return None


def _every_interval(long: Sequence[Row], usual: int) -> tuple[str, list[Row]] | None:
    if len(long) <= _LEAST_TIMES:
        return None
    # With no count of steps to go by, only costs of one size show which belong together.
    large = sorted(map(_own_time, long))[-_LEAST_TIMES] - usual
    hits = [row for row in long if _own_time(row) - usual > large / 2]
    gaps = [b.end_unix_ns - a.end_unix_ns for a, b in itertools.pairwise(hits)]
    interval = statistics.median(gaps)
    regular = sum(abs(gap - interval) <= 0.05 * interval + 1.5 * usual for gap in gaps)
    if regular < max(_LEAST_TIMES, _LEAST_HITS * len(gaps)) or interval < large + 12 * usual:
        return None
    return f"Every {duration(interval)}, a step", hits
