"""The profile of one process's steps, by line, for the flame graph. `page/src/data.ts` has the same types."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from otelprof.tables.merging import merged
from otelprof.tables.process import Process
from otelprof.tables.profile import Recording, divided
from otelprof.tables.rows import PAUSES, USUAL, Row, grouped
from otelprof.tables.site import NO_SITE, Site

_PARTS_A_STRETCH = 8
# The time of the other places stays in their line, phase or thread.
_PLACES_A_NARROWEST_STRETCH, _PLACES_A_WIDER_STRETCH = 32, 256


class Place(NamedTuple):
    # Empty for the step's own. Another thread has no phase.
    thread: str
    phase: str
    site: Site = NO_SITE
    library_site: Site = NO_SITE


class Stretch(Struct, array_like=True):
    """Samples divide a few steps poorly, so the page shows the widest stretches that fit its range."""

    first: int
    last: int
    steps: int
    # Each has an index into the places, and the microseconds that were spent there.
    times: list[tuple[int, int]]
    # The same steps, in narrower stretches.
    parts: "list[Stretch]"


class Flame(Struct):
    places: list[Place]
    whole: Stretch


def of_steps(process: Process, overall: list[Row], groups: list[list[Row]], uses_ops: bool) -> Flame | None:
    """`overall` has the steps' sums, and `groups` their narrowest stretches. `None` if no line is known."""
    if not overall:
        return None
    builder = _Builder(process, overall, uses_ops)
    whole = builder.stretch([_with_samples(row, groups) for row in overall], [], _PLACES_A_WIDER_STRETCH)
    if not any(place.site or place.library_site for place in builder.places):
        return None
    whole.parts = builder.parts(groups)
    return Flame(list(builder.places), whole)


def _with_samples(sums: Row, groups: list[list[Row]]) -> Row:
    """The sums of unusual steps may lack the samples that the steps' own rows have."""
    if sums.lines or sums.outcome == USUAL:
        return sums
    own = [row for group in groups for row in group if row.outcome == sums.outcome]
    return merged(own) if own and sum(row.steps for row in own) == sums.steps else sums


class _Builder:
    def __init__(self, process: Process, overall: list[Row], uses_ops: bool) -> None:
        self.places: dict[Place, int] = {}
        self._process = process
        self._kinds = {row.kind for row in overall if row.outcome == USUAL}
        self._no_ops = None if uses_ops else Recording([], process.tables)

    def parts(self, groups: list[list[Row]]) -> list[Stretch]:
        """The widest stretches below the whole."""
        sums = list(map(self._summed, groups))
        stretches = [self.stretch(rows, [], _PLACES_A_NARROWEST_STRETCH) for rows in sums]
        while len(stretches) > _PARTS_A_STRETCH:
            cuts = [slice(at, at + _PARTS_A_STRETCH) for at in range(0, len(sums), _PARTS_A_STRETCH)]
            sums = [self._summed([row for rows in sums[cut] for row in rows]) for cut in cuts]
            stretches = [
                self.stretch(rows, stretches[cut], _PLACES_A_WIDER_STRETCH)
                for rows, cut in zip(sums, cuts, strict=True)
            ]
        return stretches

    def stretch(self, rows: Sequence[Row], parts: list[Stretch], most_places: int) -> Stretch:
        times = _costliest(self._times(rows), most_places)
        return Stretch(
            min(row.number for row in rows),
            max(row.last_number for row in rows),
            sum(row.steps for row in rows),
            [
                (self.places.setdefault(place, len(self.places)), int(time // 1000))
                for place, time in times.items()
                if time >= 1000
            ],
            parts,
        )

    def _summed(self, rows: list[Row]) -> list[Row]:
        """One row for each outcome and kind, since different recorded steps stand for them."""
        alike = grouped(rows, lambda row: (row.outcome, row.kind if row.kind in self._kinds else ()))
        return [own[0] if len(own) == 1 else merged(own) for own in alike.values()]

    def _times(self, rows: Sequence[Row]) -> dict[Place, float]:
        """Without pauses, like the chart of step time."""
        times: dict[Place, float] = defaultdict(float)
        for row in rows:
            recording = self._no_ops or self._process.profile.recording_for(row).by_line
            for place, cost in divided(row, recording).items():
                if place.phase not in PAUSES:
                    times[Place("", place.phase, place.site, place.library_site)] += cost.host_ns
            for line in row.lines:
                if line.thread:
                    inner = NO_SITE if line.inner is line.site else line.inner
                    times[Place(line.thread, "", line.site, inner)] += line.time_ns
        return times


def _costliest(times: dict[Place, float], most: int) -> dict[Place, float]:
    kept = set(heapq.nlargest(most, times, key=times.__getitem__))
    lines = {place[:3] for place in kept}
    folded: dict[Place, float] = defaultdict(float)
    for place, time in times.items():
        if place in kept:
            folded[place] += time
        else:
            folded[Place(place.thread, place.phase, place.site if place[:3] in lines else NO_SITE)] += time
    return folded
