"""Percentiles of the times that several processes have counted."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable

from otelprof.tables.process import Distribution

_MAX_EXACT_TIMES = 50_000
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


def of(distributions: Iterable[Distribution | None]) -> dict[str, int]:
    """Empty if there are no times."""
    tables = [
        distribution.times_ns for distribution in distributions if distribution and distribution.times_ns
    ]
    return dict(zip(_PERCENTILES, _of_times(_merged(tables)), strict=True)) if tables else {}


def _merged(tables: list[list[tuple[int, int]]]) -> list[tuple[int, int]]:
    """In order of time. Where there are very many, times within a thousandth are counted as one."""
    is_large = sum(map(len, tables)) > _MAX_EXACT_TIMES
    unit = max(min(table[len(table) // 4][0] for table in tables) // 1000, 1) if is_large else 1
    counts: dict[int, int] = defaultdict(int)
    for table in tables:
        for time, count in table:
            counts[time - time % unit] += count
    return sorted(counts.items())


def _of_times(times: list[tuple[int, int]]) -> list[int]:
    """Between two steps it interpolates, as numpy does."""
    reached = list(itertools.accumulate(count for _, count in times))

    def percentile(share: float) -> int:
        place, fraction = divmod(share * (reached[-1] - 1), 1)
        below, above = (
            times[min(bisect.bisect_right(reached, at), len(times) - 1)][0] for at in (place, place + 1)
        )
        return round(below + fraction * (above - below))

    return [percentile(share) for share in _PERCENTILES.values()]
