"""`regression` and `drift`: steps became slower, at one step or bit by bit, and stayed so."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from otelprof.analysis import wording
from otelprof.analysis.claims.candidate import Candidate, Claim, Selection, host_wait
from otelprof.analysis.detectors import segmentation
from otelprof.analysis.detectors.growth import Growth, largest_rise, own_phases, own_rises
from otelprof.analysis.wording import duration
from otelprof.tables.merging import merged
from otelprof.tables.process import Process
from otelprof.tables.rollup import Rollup
from otelprof.tables.rows import COMPUTING, Row
from otelprof.tables.step_tables import Tables

# A change of a tenth must be found, though it is measured with some error.
_LEAST_CHANGE = 0.08
_LEAST_STEPS = 15
_FEWEST_ROWS = 3
# Shorter spells, and smaller changes, come and go on any shared machine.
_LEAST_SPELL_NS = 500_000_000
_LEAST_GROWTH_NS = 500_000
_STANDARD_ERRORS = 5
# The standard error of a median, over that of a mean.
_MEDIAN_ERROR = 1.25
# A phase has only its mean in each row, which spikes would spoil in longer ones.
_FEW_STEPS = 4
# A core that a neighbour slows, slows some work this much more than other work.
_UNEVENNESS = 3


class _Change(NamedTuple):
    before: Sequence[Row]
    after: Sequence[Row]
    is_gradual: bool
    # Beyond what the steps would have taken without it.
    lost_ns: float
    # The last step that it lasts to.
    last: int


def find(process: Process) -> Iterator[Candidate]:
    """The job's own time and its waits for the host are judged apart, so that neither hides the other."""
    for name in process.steps:
        if name != "window" and (rows := _series(process.tables, name)):
            recent = process.tables.recent(name)
            for change in _changes_of_the_job(rows, recent):
                if candidate := _of_the_job(change, recent, process.rank):
                    yield candidate
            if candidate := _of_the_host(rows, recent, process.rank):
                yield candidate


def _series(tables: Tables, name: str) -> list[Row]:
    ranges = tables.ranges(name)
    return ranges.by_range(row for row in ranges.rows if row.is_timed and row.phases_ns)


def _changes_of_the_job(rows: list[Row], recent: list[Row]) -> Iterator[_Change]:
    """The largest, and one that came before it or has come since."""
    first = _change_in(rows)
    if first and first.is_gradual:
        yield first
        return
    if first and (earlier := _change_in(first.before)) and not earlier.is_gradual:
        since = [*earlier.after, *first.after]
        lasting = sum(row.steps for row in since) / sum(row.steps for row in earlier.after)
        yield earlier._replace(lost_ns=lasting * earlier.lost_ns, last=first.last)
        first = _change_in(since)
    if first:
        yield first
        if later := _change_in(first.after):
            yield later
            return
    # The rows of a long run are long, and a new change shows sooner in the recent steps.
    if recent and max(row.steps for row in rows) > 2 * _LEAST_STEPS:
        rollup = Rollup()
        rollup.add(row for row in recent if not first or row.end_unix_ns > first.after[0].end_unix_ns)
        if later := _change_in(Tables.of(rollup).timeline(recent[0].name)):
            yield later


def _typical(rows: Sequence[Row]) -> float:
    return statistics.median(row.own_ns for row in rows)


def _change_in(rows: Sequence[Row]) -> _Change | None:
    change = _lasting_rise(rows, [row.own_ns for row in rows])
    if len(rows) < 2 * _FEWEST_ROWS or max(row.steps for row in rows) > _FEW_STEPS:
        return change
    # Where one phase has grown, its own times show how and when, without the noise of the others.
    before, after = rows[: len(rows) // 2], rows[-max(len(rows) // 8, _FEWEST_ROWS) :]
    if not (phase := _multiplied(before, after)):
        if change is None:
            return None
        before, after = change.before, change.after
        phase, rise = largest_rise(own_phases(_without_spikes(before)), own_phases(_without_spikes(after)))
        if rise < 0.6 * (_typical(after) - _typical(before)):
            return change
    rest = _typical(before) - own_phases(_without_spikes(before)).get(phase, 0)
    return _lasting_rise(rows, [rest + own_phases(row).get(phase, 0) for row in rows]) or change


def _multiplied(before: Sequence[Row], after: Sequence[Row]) -> str:
    """The phase that has grown most, of those that have grown more than a slower core can explain."""
    earlier, later = _without_spikes(before), _without_spikes(after)
    old, least = own_phases(earlier), _LEAST_CHANGE * _typical(before)
    grown = {
        phase: rise
        for phase, rise in own_rises(earlier, later).items()
        if phase != "collective" and rise > max(_UNEVENNESS * old.get(phase, 0), least)
    }
    return largest_rise({}, grown)[0]


def _lasting_rise(rows: Sequence[Row], times: list[float], least: float = _LEAST_GROWTH_NS) -> _Change | None:
    """The largest of the changes in `times`, if steps have stayed slower since."""
    median, count = statistics.median, len(rows)
    reached = list(itertools.accumulate(row.steps for row in rows))
    segments = segmentation.segments(times)
    levels = [segment.median for segment in segments for _ in range(segment.start, segment.stop)]
    splits = [
        segment.start
        for segment in segments[1:]
        if _LEAST_STEPS <= reached[segment.start - 1] <= reached[-1] - _LEAST_STEPS
    ]
    if not splits:
        return None

    def rise(at: int) -> float:
        """The rise at this place, weighted so that one with many points on both sides counts most."""
        return (statistics.fmean(levels[at:]) - statistics.fmean(levels[:at])) * math.sqrt(at * (count - at))

    split = max(splits, key=rise)
    is_gradual, edge = _is_gradual(times, split), max(count // 8, 5)
    before, after = (rows[:edge], rows[-edge:]) if is_gradual else (rows[:split], rows[split:])
    old, new = median(times[: len(before)]), median(times[-len(after) :])
    error = _MEDIAN_ERROR * segmentation.noise_of(times) * math.sqrt(1 / len(before) + 1 / len(after))
    least = max(_LEAST_CHANGE * old, least, _STANDARD_ERRORS * error)
    lasts = median(times[-max(len(after) // 3, min(len(after), 5)) :]) - old >= 0.75 * least
    if new - old < least or not lasts or sum(row.time_ns for row in rows[split:]) < _LEAST_SPELL_NS:
        return None
    since = 0 if is_gradual else split
    lost = sum(
        row.steps * max(level - old, 0) for row, level in zip(rows[since:], levels[since:], strict=True)
    )
    return _Change(before, after, is_gradual, lost, rows[-1].last_number)


def _is_gradual(times: list[float], split: int) -> bool:
    """Whether under half of the rise comes at the split itself. A creep may set in late, or speed up."""
    median, later = statistics.median, times[split:]
    near = max(min(split, len(later)) // 4, _FEWEST_ROWS)
    jump = median(later[:near]) - median(times[max(split - near, 0) : split])
    whole = median(later[-max(len(later) // 3, _FEWEST_ROWS) :]) - median(times[:split])
    return jump < whole / 2


def _without_spikes(rows: Sequence[Row]) -> Row:
    """Means would otherwise tell of a few slow steps, and not of the change."""
    return merged(sorted(rows, key=lambda row: row.time_ns / row.steps)[: max(len(rows) * 4 // 5, 1)])


def _of_the_job(change: _Change, recent: list[Row], rank: int) -> Candidate | None:
    old, new = _typical(change.before), _typical(change.after)
    before, after = _without_spikes(change.before), _without_spikes(change.after)
    growth, multiplied = Growth.between(before, after), _multiplied(change.before, change.after)
    if new - old - _from_a_slower_core(before, after) < _LEAST_CHANGE * old:
        if not multiplied or new - old < _LEAST_CHANGE * old:
            return None
        growth = Growth.between(before, after, multiplied)

    def time(row: Row) -> float:
        return row.phases_ns.get(multiplied, 0) / row.steps if multiplied else row.own_ns

    steps = _steps_of(change, recent, time)
    if not (slowed := _slowed(change, steps)):
        return None
    otherwise = "Find what the job began to do there at that step."
    if change.is_gradual:
        otherwise = "Look for something there that piles up, such as hooks, a list or a cache."
    name = change.after[0].name
    return Candidate(
        kind="drift" if change.is_gradual else "regression",
        title=f"{slowed}: they spend {growth.describe()}.",
        advice=growth.advice(otherwise),
        steps=steps,
        subject=growth.subject,
        site=growth.site or None,
        step_name=name,
        group="change",
        claims=growth.claims(change.lost_ns, Selection(name=name, steps=(steps[0], max(steps))), rank),
    )


def _from_a_slower_core(before: Row, after: Row) -> float:
    """The most that a slower core could add. A core slows all work, so the least slowed phase is a limit."""
    old, new = own_phases(before), own_phases(after)
    ratios = [new.get(key, 0) / ns for key, ns in old.items() if key in COMPUTING and ns > before.own_ns / 50]
    if 2 * after.device_ns > after.time_ns or not before.cpu_ns:
        return 0
    # Processes that compete for the cores also compete for their caches, and hold up the other ranks.
    crowding = min(max(row.waits_ns.get("core", 0) / max(row.time_ns, 1) for row in (before, after)), 0.25)
    slowdown = min(max(min(ratios) - 1, 0) if len(ratios) > 1 else 0, 1) + crowding
    more_cpu = max(after.cpu_ns / after.steps - before.cpu_ns / before.steps, 0)
    held_up = 0.0
    if crowding > _LEAST_CHANGE:
        held_up = max(new.get("collective", 0) - old.get("collective", 0), 0)
    return min(_UNEVENNESS * slowdown * before.cpu_ns / before.steps, more_cpu) + held_up


def _of_the_host(rows: list[Row], recent: list[Row], rank: int) -> Candidate | None:
    own = _typical(rows)

    def time(row: Row) -> float:
        return own + row.waited_ns / row.steps

    # Waits of less than a fifth come and go with a host's neighbours.
    if not (change := _lasting_rise(rows, list(map(time, rows)), max(_LEAST_GROWTH_NS, own / 5))):
        return None
    earlier, later = _without_spikes(change.before), _without_spikes(change.after)
    reason, _ = largest_rise(earlier.means(earlier.waits_ns), later.means(later.waits_ns))
    steps, name = _steps_of(change, recent, time), rows[0].name
    if reason not in wording.WAITS or not (slowed := _slowed(change, steps)):
        return None
    return Candidate(
        kind="host",
        title=f"{slowed}: they {wording.WAITS[reason]}.",
        advice=wording.ADVICE[reason],
        steps=steps,
        subject=reason,
        step_name=name,
        claims=[
            Claim(
                Selection(name=name, steps=(steps[0], max(steps)), part=host_wait(reason)),
                change.lost_ns,
                rank,
            )
        ],
    )


def _slowed(change: _Change, steps: tuple[int, int]) -> str:
    """The times are those on the chart, with waits for the host. Empty if the chart shows no rise."""
    old, new = (statistics.median(row.median_ns for row in rows) for rows in (change.before, change.after))
    if new - old < _LEAST_CHANGE / 2 * old:
        return ""
    when = (
        f"bit by bit, between steps {steps[0]} and {steps[1]}" if change.is_gradual else f"at step {steps[0]}"
    )
    return (
        f"{wording.steps_called(change.after[0].name)} slowed from {duration(old)} to {duration(new)} {when}"
    )


def _steps_of(change: _Change, recent: list[Row], time: Callable[[Row], float]) -> tuple[int, int]:
    """A sudden change lies in one of two rows. Single steps show where, or else the rows' mean does."""
    last = change.last
    if change.is_gradual:
        return change.before[0].number, last
    edge = merged([change.before[-1], change.after[0]])
    if edge.steps <= 2:
        return change.after[0].number, last
    # One more step on each side lets the change lie at an end of those rows.
    end = sum(row.end_unix_ns <= edge.end_unix_ns for row in recent)
    if end >= edge.steps and edge.end_unix_ns:
        near = recent[max(end - edge.steps - 1, 0) : end + 1]
        return near[segmentation.best_split(list(map(time, near)))[1]].number, last
    old, new = (statistics.median(map(time, rows)) for rows in (change.before, change.after))
    mean = time(structs.replace(edge, typical_own_ns=0))
    slower_share = min(max((mean - old) / max(new - old, 1), 0), 1)
    return min(edge.last_number + 1 - round(slower_share * edge.steps), last), last
