"""Finds the changes in a series: of step time, of a phase, of a rank's lateness or of memory.

The method is binary segmentation with the sum of absolute deviations from the median as its cost, so spikes
move nothing. Where a whole segment shows no change, shorter overlapping parts of it are tried, as in seeded
binary segmentation (Kovács, Li, Bühlmann and Munk, 2023). That finds a spell which came and went.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# A median of fewer points would follow one spike.
_LEAST_POINTS = 3
# The standard deviation of normal noise, over the median distance between two neighbours.
_DEVIATION_A_DISTANCE = 1.048
# A stretch counts as high if this share of its points is, and if it has this many or is half of the series.
_MOSTLY, _LEAST_STRETCH = 0.75, 15


class Segment(NamedTuple):
    start: int
    stop: int
    median: float


def noise_of(values: Sequence[float]) -> float:
    """A standard deviation that neither changes nor spikes widen."""
    distances = [abs(later - earlier) for earlier, later in itertools.pairwise(values)]
    return _DEVIATION_A_DISTANCE * statistics.median(distances or [0])


def _costs_of_beginnings(values: Sequence[float]) -> list[float]:
    """The cost of the first 0, 1, 2... values. Each adds its distance from the median of those before."""
    seen: list[float] = []
    costs = [0.0]
    for count, value in enumerate(values):
        distance = max(seen[(count - 1) // 2] - value, value - seen[count // 2], 0) if seen else 0
        costs.append(costs[-1] + distance)
        bisect.insort(seen, value)
    return costs


def best_split(values: Sequence[float], least_points: int = 1) -> tuple[float, int]:
    """By how much one change can lower the cost, and the first point after that change."""
    before, after = _costs_of_beginnings(values), _costs_of_beginnings(values[::-1])[::-1]
    places = range(least_points, len(values) - least_points + 1)
    return max(((before[-1] - before[at] - after[at], at) for at in places), default=(0, 0))


def _seeded_intervals(start: int, stop: int) -> Iterator[list[tuple[int, int]]]:
    """The whole, and then ever shorter parts that overlap by half."""
    length = stop - start
    while length >= 2 * _LEAST_POINTS:
        starts = {*range(start, stop - length, max(length // 2, 1)), stop - length}
        yield [(first, first + length) for first in sorted(starts)]
        length //= 2


def segments(values: Sequence[float]) -> list[Segment]:
    """The stretches between the changes, in order."""
    # This is the Bayesian information criterion for a change's place and its size.
    penalty = 2 * noise_of(values) * math.log(max(len(values), 1))
    found, unsettled = [], [(0, len(values))] if values else []
    while unsettled:
        start, stop = unsettled.pop()
        for intervals in _seeded_intervals(start, stop):
            splits = ((best_split(values[first:end], _LEAST_POINTS), first) for first, end in intervals)
            (gain, at), first = max(splits)
            if gain > penalty + 1e-9 * abs(values[first + at]):
                unsettled += [(first + at, stop), (start, first + at)]
                break
        else:
            found.append(Segment(start, stop, statistics.median(values[start:stop])))
    return found


def longest_stretch_above(values: Sequence[float], limit: float) -> range | None:
    """The longest run of segments in which most points exceed the limit, if it is too long to be chance."""
    least = min(_LEAST_STRETCH, math.ceil(len(values) / 2))
    reached = list(itertools.accumulate((value > limit for value in values), initial=0))

    def is_high(start: int, stop: int) -> bool:
        return reached[stop] - reached[start] >= _MOSTLY * (stop - start)

    # Thousands of ranks are asked about, and nearly all fail this cheap test.
    if reached[-1] < _MOSTLY * least or not any(is_high(at - least, at) for at in range(least, len(reached))):
        return None
    stretches = []
    for is_above, own in itertools.groupby(segments(values), lambda segment: segment.median > limit):
        run = list(own)
        if is_above and is_high(run[0].start, run[-1].stop):
            stretches.append(range(run[0].start, run[-1].stop))
    longest = max(stretches, key=len, default=range(0))
    return longest if longest and len(longest) >= least else None
