"""`regression` and `drift`: steps became slower, at one step or bit by bit, and stayed so."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import structs

from otelprof.findings.kinds import host
from otelprof.findings.past import Past
from otelprof.findings.stretches import Growth, Stretch, largest_rise
from otelprof.findings.sums import duration
from otelprof.model.finding import Finding
from otelprof.model.history import Period, Periods

# A change of a tenth must be found, though it is measured with some error.
_LEAST_CHANGE = 0.08
_LEAST_STEPS = 15
_FEWEST_PERIODS = 3
# Shorter spells, and smaller changes, come and go on any shared machine.
_LEAST_SPELL_NS = 500_000_000
_LEAST_GROWTH_NS = 500_000
_STANDARD_ERRORS = 5
# A phase has only its mean in each period, which spikes would spoil in longer ones.
_FEW_STEPS = 4
# A core that a neighbour slows, slows some work this much more than other work.
_UNEVENNESS = 3


@dataclass(frozen=True)
class _Change:
    before: Sequence[Period]
    after: Sequence[Period]
    is_gradual: bool
    # Beyond what the steps would have taken without it.
    lost_ns: float


def find(past: Past) -> Iterator[Finding]:
    past.history.whole.settle()
    if early := _found_early(past):
        yield early
    change = _change_in(past.history.whole.periods[_FEWEST_PERIODS if early else 0 :])
    # The periods of a long run are long, and a new change shows sooner in the recent steps.
    if change is None and past.history.whole.steps_a_period > 2 * _LEAST_STEPS:
        recent = Periods()
        for row in past.recent:
            recent.add(row)
        recent.settle()
        change = _change_in(recent.periods)
    if change is not None and (finding := _explain(change, past)):
        yield finding


def _found_early(past: Past) -> Finding | None:
    """As a run grows, its first periods merge, and no longer show a change that came early.

    Such a finding is kept for as long as steps stay as slow.
    """
    periods = past.history.whole.periods
    for known in past.known:
        is_own = known.kind == "regression" and known.title.startswith(past.steps)
        if not (is_own and known.steps and past.history.whole.steps_a_period > _FEW_STEPS):
            continue
        since = periods[_FEWEST_PERIODS:]
        is_early = known.steps[0] <= since[0].last
        if is_early and _typical(since[-5:]) > (1 - _LEAST_CHANGE / 2) * _typical(since[:5]):
            return structs.replace(known, steps=(known.steps[0], periods[-1].last))
    return None


def _typical(periods: Sequence[Period]) -> float:
    return statistics.median(each.typical_ns for each in periods)


def _change_in(periods: Sequence[Period]) -> _Change | None:
    change = _change_of(periods, [each.typical_ns for each in periods])
    if len(periods) < 2 * _FEWEST_PERIODS or max(each.steps for each in periods) > _FEW_STEPS:
        return change
    # Where one phase has grown, its own times show how and when, without the noise of the others.
    edge = max(len(periods) // 8, _FEWEST_PERIODS)
    before, old = _without_spikes(periods[: len(periods) // 2]), _typical(periods[: len(periods) // 2])
    phase, rise = _most_grown(before, _without_spikes(periods[-edge:]), _LEAST_CHANGE * old)
    if not phase:
        if change is None:
            return None
        before, old = _without_spikes(change.before), _typical(change.before)
        phase, rise = largest_rise(before.phases, _without_spikes(change.after).phases)
        if rise < 0.6 * (_typical(change.after) - old):
            return change
    rest = old - before.phases.get(phase, 0)
    return (
        _change_of(periods, [rest + each.phases_ns.get(phase, 0) / each.steps for each in periods]) or change
    )


def _most_grown(before: Stretch, after: Stretch, least: float) -> tuple[str, float]:
    """Of the phases that have grown many times over, which a slower core cannot explain."""
    grown = {
        phase: time
        for phase, time in after.phases.items()
        if time - before.phases.get(phase, 0) > max(_UNEVENNESS * before.phases.get(phase, 0), least)
        and phase != "collective"
    }
    return largest_rise(before.phases, grown)


def _change_of(periods: Sequence[Period], times: list[float]) -> _Change | None:
    # The median of three drops single spikes, and keeps an edge where it is.
    smooth = [statistics.median(times[max(min(at - 1, len(times) - 3), 0) :][:3]) for at in range(len(times))]
    reached = list(itertools.accumulate(each.steps for each in periods))
    splits = [
        at
        for at in range(_FEWEST_PERIODS, len(periods))
        if _LEAST_STEPS <= reached[at - 1] <= reached[-1] - _LEAST_STEPS
    ]
    if not splits:
        return None
    sums, count = [0, *itertools.accumulate(smooth)], len(smooth)

    def rise(at: int) -> float:
        """Its square is the variance that an edge at this place explains."""
        return ((sums[-1] - sums[at]) / (count - at) - sums[at] / at) * math.sqrt(at * (count - at) / count)

    split = max(splits, key=rise)
    later = smooth[split:]
    by_slope = statistics.linear_regression(range(count), smooth).slope ** 2 * count * (count**2 - 1) / 12
    # A creep may also set in late, or speed up.
    third = len(later) // 3
    goes_on = third > 2 and statistics.median(later[-third:]) - statistics.median(later[:third]) > 0.5 * (
        statistics.median(later) - statistics.median(smooth[:split])
    )
    is_gradual = by_slope > rise(split) ** 2 or goes_on
    edge = max(count // 8, 5)
    before, after = (periods[:edge], periods[-edge:]) if is_gradual else (periods[:split], periods[split:])

    old = statistics.median(times[: len(before)])
    new = statistics.median(times[-len(after) :])
    noise = statistics.median(abs(b - a) for a, b in itertools.pairwise(times))
    error = 1.3 * noise * math.sqrt(1 / len(before) + 1 / len(after))
    least = max(_LEAST_CHANGE * old, _LEAST_GROWTH_NS, _STANDARD_ERRORS * error)
    lasts = statistics.median(times[-max(len(after) // 3, min(len(after), 5)) :]) - old >= 0.75 * least
    spell = sum(each.steps * each.typical_ns for each in periods[split:])
    if new - old < least or not lasts or spell < _LEAST_SPELL_NS:
        return None
    since = 0 if is_gradual else split
    lost = sum(
        each.steps * max(time - old, 0) for each, time in zip(periods[since:], smooth[since:], strict=True)
    )
    return _Change(before, after, is_gradual, lost)


def _without_spikes(periods: Sequence[Period]) -> Stretch:
    """Means would otherwise tell of a few slow steps, and not of the change."""
    ordered = sorted(periods, key=lambda each: sum(each.phases_ns.values()) / each.steps)
    return Stretch.of_periods(ordered[: max(len(ordered) * 4 // 5, 1)])


def _explain(change: _Change, past: Past) -> Finding | None:
    old, new = _typical(change.before), _typical(change.after)
    before, after = _without_spikes(change.before), _without_spikes(change.after)
    growth = Growth.between(before, after)
    # A phase that has grown many times over shows the step more sharply than whole steps do.
    sharpest, _ = _most_grown(before, after, _LEAST_CHANGE * old)
    middle = (before.phases.get(sharpest, 0) + after.phases[sharpest]) / 2 if sharpest else (old + new) / 2
    first = change.before[0].first if change.is_gradual else _onset(change, sharpest, middle, past)
    last = change.after[-1].last
    how = f"bit by bit, between steps {first} and {last}" if change.is_gradual else f"at step {first}"
    title = f"{past.steps} slowed from {duration(old)} to {duration(new)} {how}"
    share = min(change.lost_ns / max(past.history.wall_ns, 1), 1)

    reason, _ = largest_rise(before.waits, after.waits)
    waited = sum(after.waits.values()) - sum(before.waits.values())
    if new - old < _LEAST_CHANGE * old:
        return None
    if waited > (new - old) / 3:
        title += f": they {host.WAITS[reason].verb}."
        return Finding(
            kind="host",
            title=title,
            advice=host.WAITS[reason].advice,
            share=share,
            steps=(first, last),
            subject=reason,
        )
    unexplained = new - old - max(waited, 0) - _from_a_slower_core(before, after, growth)
    if unexplained < _LEAST_CHANGE * old:
        if not sharpest:
            return None
        growth = Growth.between(before, after, sharpest)
    otherwise = (
        "Look for something there that piles up, such as hooks, a list or a cache."
        if change.is_gradual
        else f"Find what the job began to do there at step {first}."
    )
    return Finding(
        kind="drift" if change.is_gradual else "regression",
        title=f"{title}: they spend {growth.describe()}.",
        advice=growth.advice(otherwise),
        share=share,
        steps=(first, last),
        subject=growth.subject,
    )


def _from_a_slower_core(before: Stretch, after: Stretch, growth: Growth) -> float:
    """The time that a slower core could have added. It is judged by a phase whose work has not changed."""
    crowding = before.waits.get("core", 0) + after.waits.get("core", 0)
    # Processes that compete for the cores also compete for their caches.
    from_crowding = (
        _UNEVENNESS * crowding if growth.phase in ("forward", "backward", "optimizer", "collective") else 0
    )
    fixed = "backward" if growth.phase == "optimizer" else "optimizer"
    if not (before.phases.get(fixed) and after.cpu):
        return from_crowding
    slowdown = min(after.phases.get(fixed, 0) / before.phases[fixed] - 1, 1)
    return from_crowding + min(max(_UNEVENNESS * slowdown * before.cpu, 0), max(after.cpu - before.cpu, 0))


def _onset(change: _Change, phase: str, middle: float, past: Past) -> int:
    """The edge lies in one of two periods. The rows show where, until they are too old."""
    earliest, latest = change.before[-1].first, change.after[0].last
    for known in past.known:
        if (
            known.kind == "regression"
            and known.steps
            and earliest <= known.steps[0] <= latest
            and past.recent
            and past.recent[0].number > earliest
        ):
            return known.steps[0]
    rows = [row for row in past.recent if earliest <= row.number <= latest]
    if not rows or rows[0].number > earliest:
        return change.after[0].first
    times = (row.phases_ns.get(phase, 0) if phase else row.time_ns for row in rows)
    slow_less_usual = list(itertools.accumulate((1 if time > middle else -1 for time in times), initial=0))
    return rows[min(range(len(rows)), key=slow_less_usual.__getitem__)].number
