"""`regression` and `drift`: steps became slower, at one step or bit by bit, and stayed so."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from otelprof.findings import wording
from otelprof.findings.growth import Growth, largest_rise, own_phases
from otelprof.findings.sums import duration
from otelprof.model.finding import Found
from otelprof.model.history import History, Past
from otelprof.model.rows import COMPUTING, Row, summed

# A change of a tenth must be found, though it is measured with some error.
_LEAST_CHANGE = 0.08
_LEAST_STEPS = 15
_FEWEST_ROWS = 3
# Shorter spells, and smaller changes, come and go on any shared machine.
_LEAST_SPELL_NS = 500_000_000
_LEAST_GROWTH_NS = 500_000
_STANDARD_ERRORS = 5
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


def find(past: Past) -> Iterator[Found]:
    """The job's own time and its waits for the host are judged apart, so that neither hides the other."""
    if early := _found_early(past):
        yield early
    rows = past.coarse[_FEWEST_ROWS if early else 0 :]
    change = _change_in(rows)
    # The rows of a long run are long, and a new change shows sooner in the recent steps.
    if change is None and max(row.steps for row in past.coarse) > 2 * _LEAST_STEPS:
        recent = History(past.name)
        for row in past.recent:
            recent.add(row)
        change = _change_in(recent.coarse())
    if change and (found := _of_the_job(change, past)):
        yield found
    own = _typical(rows)
    # Waits of less than this come and go with a host's neighbours.
    least = max(_LEAST_GROWTH_NS, own / 5)
    if change := _change_of(rows, [own + row.waited_ns / row.steps for row in rows], least):
        waits = (_without_spikes(each) for each in (change.before, change.after))
        reason, _ = largest_rise(*(each.means(each.waits_ns) for each in waits))
        yield _found(change, past, "", reason, f"they {wording.WAITS[reason]}", wording.ADVICE[reason])


def _found_early(past: Past) -> Found | None:
    """As a run grows, its first rows merge, and hide an early change. It is kept while steps stay as slow."""
    since = past.coarse[_FEWEST_ROWS:]
    for known in past.known:
        is_own = (
            (known.kind, known.name) == ("regression", past.name) and since and since[0].steps > _FEW_STEPS
        )
        if is_own and known.steps and known.steps[0] <= since[0].last_number:
            lasts = _typical(since[-5:]) > (1 - _LEAST_CHANGE / 2) * _typical(since[:5])
            return structs.replace(known, steps=(known.steps[0], since[-1].last_number)) if lasts else None
    return None


def _typical(rows: Sequence[Row]) -> float:
    return statistics.median(row.own_ns for row in rows)


def _change_in(rows: Sequence[Row]) -> _Change | None:
    change = _change_of(rows, [row.own_ns for row in rows])
    if len(rows) < 2 * _FEWEST_ROWS or max(row.steps for row in rows) > _FEW_STEPS:
        return change
    # Where one phase has grown, its own times show how and when, without the noise of the others.
    before, after = rows[: len(rows) // 2], rows[-max(len(rows) // 8, _FEWEST_ROWS) :]
    if not (phase := _multiplied(before, after)):
        if change is None:
            return None
        before, after = change.before, change.after
        phase, rise = largest_rise(*(own_phases(_without_spikes(each)) for each in (before, after)))
        if rise < 0.6 * (_typical(after) - _typical(before)):
            return change
    rest = _typical(before) - own_phases(_without_spikes(before)).get(phase, 0)
    return _change_of(rows, [rest + own_phases(row).get(phase, 0) for row in rows]) or change


def _multiplied(before: Sequence[Row], after: Sequence[Row]) -> str:
    """The phase that has grown most, of those that have grown more than a slower core can explain."""
    old, new = (own_phases(_without_spikes(each)) for each in (before, after))
    least = _LEAST_CHANGE * _typical(before)
    grown = {
        key: ns for key, ns in new.items() if ns - old.get(key, 0) > max(_UNEVENNESS * old.get(key, 0), least)
    }
    grown.pop("collective", None)
    return largest_rise(old, grown)[0]


def _change_of(rows: Sequence[Row], times: list[float], least: float = _LEAST_GROWTH_NS) -> _Change | None:
    # The median of three drops single spikes, and keeps an edge where it is.
    smooth = [statistics.median(times[max(min(at - 1, len(times) - 3), 0) :][:3]) for at in range(len(times))]
    reached, count = list(itertools.accumulate(row.steps for row in rows)), len(rows)
    splits = [
        at
        for at in range(_FEWEST_ROWS, count)
        if _LEAST_STEPS <= reached[at - 1] <= reached[-1] - _LEAST_STEPS
    ]
    if not splits:
        return None
    sums = [0, *itertools.accumulate(smooth)]

    def rise(at: int) -> float:
        """Its square is the variance that an edge at this place explains."""
        return ((sums[-1] - sums[at]) / (count - at) - sums[at] / at) * math.sqrt(at * (count - at) / count)

    split, median = max(splits, key=rise), statistics.median
    later, third = smooth[split:], (count - split) // 3
    by_slope = statistics.linear_regression(range(count), smooth).slope ** 2 * count * (count**2 - 1) / 12
    # A creep may also set in late, or speed up.
    goes_on = (
        third > 2
        and median(later[-third:]) - median(later[:third]) > (median(later) - median(smooth[:split])) / 2
    )
    is_gradual, edge = by_slope > rise(split) ** 2 or goes_on, max(count // 8, 5)
    before, after = (rows[:edge], rows[-edge:]) if is_gradual else (rows[:split], rows[split:])

    old, new = median(times[: len(before)]), median(times[-len(after) :])
    noise = median(abs(b - a) for a, b in itertools.pairwise(times))
    error = 1.3 * noise * math.sqrt(1 / len(before) + 1 / len(after))
    least = max(_LEAST_CHANGE * old, least, _STANDARD_ERRORS * error)
    lasts = median(times[-max(len(after) // 3, min(len(after), 5)) :]) - old >= 0.75 * least
    if new - old < least or not lasts or sum(row.time_ns for row in rows[split:]) < _LEAST_SPELL_NS:
        return None
    since = range(0 if is_gradual else split, count)
    return _Change(before, after, is_gradual, sum(rows[at].steps * max(smooth[at] - old, 0) for at in since))


def _without_spikes(rows: Sequence[Row]) -> Row:
    """Means would otherwise tell of a few slow steps, and not of the change."""
    return summed(sorted(rows, key=lambda row: row.time_ns / row.steps)[: max(len(rows) * 4 // 5, 1)])


def _of_the_job(change: _Change, past: Past) -> Found | None:
    old, new = _typical(change.before), _typical(change.after)
    before, after = _without_spikes(change.before), _without_spikes(change.after)
    growth, multiplied = Growth.between(before, after), _multiplied(change.before, change.after)
    if new - old - _from_a_slower_core(before, after) < _LEAST_CHANGE * old:
        if not multiplied or new - old < _LEAST_CHANGE * old:
            return None
        growth = Growth.between(before, after, multiplied)
    otherwise = "Find what the job began to do there at that step."
    if change.is_gradual:
        otherwise = "Look for something there that piles up, such as hooks, a list or a cache."
    found = _found(
        change, past, multiplied, growth.phase, f"they spend {growth.describe()}", growth.advice(otherwise)
    )
    return structs.replace(found, subject=growth.subject, site=growth.site or None)


def _from_a_slower_core(before: Row, after: Row) -> float:
    """The most that a slower core could have added.

    It slows all work, so the least slowed phase limits it.
    """
    old, new = own_phases(before), own_phases(after)
    ratios = [new.get(key, 0) / ns for key, ns in old.items() if key in COMPUTING and ns > before.own_ns / 50]
    if 2 * after.device_ns > after.time_ns or not before.cpu_ns:
        return 0
    # Processes that compete for the cores also compete for their caches, and hold up the other ranks.
    crowding = min(max(row.waits_ns.get("core", 0) / max(row.time_ns, 1) for row in (before, after)), 0.25)
    slowdown = min(max(min(ratios) - 1, 0) if len(ratios) > 1 else 0, 1) + crowding
    more_cpu = max(after.cpu_ns / after.steps - before.cpu_ns / before.steps, 0)
    held_up = max(new.get("collective", 0) - old.get("collective", 0), 0) * (crowding > _LEAST_CHANGE)
    return min(_UNEVENNESS * slowdown * before.cpu_ns / before.steps, more_cpu) + held_up


def _found(change: _Change, past: Past, sharpest: str, place: str, what: str, advice: str) -> Found:
    is_hosts = place in wording.WAITS
    old, new = (
        statistics.median(row.own_ns + is_hosts * row.waited_ns / row.steps for row in rows)
        for rows in (change.before, change.after)
    )
    first = change.before[0].number if change.is_gradual else _onset(change, sharpest, past)
    last = change.after[-1].last_number
    how = f"bit by bit, between steps {first} and {last}" if change.is_gradual else f"at step {first}"
    return Found(
        kind="host" if is_hosts else "drift" if change.is_gradual else "regression",
        title=f"{wording.steps_called(past.name)} slowed from {duration(old)} to "
        f"{duration(new)} {how}: {what}.",
        advice=advice,
        share=min(change.lost_ns / past.whole_ns, 1),
        steps=(first, last),
        subject=place,
        name=past.name,
        place=place,
        count=max(last - first + 1, 1),
    )


def _onset(change: _Change, phase: str, past: Past) -> int:
    """The edge lies in one of two rows.

    Single steps show where, most sharply in a phase that has multiplied.
    """
    earliest, latest = change.before[-1].number, change.after[0].last_number
    rows = [row for row in past.recent if earliest <= row.number <= latest]
    if not rows or rows[0].number > earliest:
        known = (each.steps[0] for each in past.known if each.name == past.name and each.steps)
        return next((each for each in known if earliest <= each <= latest), change.after[0].number)

    def time(row: Row) -> float:
        return (row.phases_ns.get(phase, 0) if phase else row.time_ns) / row.steps

    middle = sum(statistics.median(map(time, each)) for each in (change.before, change.after)) / 2
    slow_less_usual = list(itertools.accumulate((1 if time(row) > middle else -1 for row in rows), initial=0))
    return rows[min(range(len(rows)), key=slow_less_usual.__getitem__)].number
