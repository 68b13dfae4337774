"""The costliest lines of each part of a run other than its steps, and the times of its requests."""

import math
from collections import defaultdict

from otelprof.analysis.summary import percentiles
from otelprof.analysis.summary.schema import PartLine
from otelprof.tables.process import Distribution
from otelprof.tables.rows import grouped, total
from otelprof.tables.run import Run
from otelprof.tables.site import Site

_LINES_A_PART = 12
# The lines of this many processes of an attempt stand for those of thousands.
_READ_PROCESSES = 8


def lines(run: Run) -> dict[str, list[PartLine]]:
    """Like `run_ns`, each time is a process's mean, summed over the attempts."""
    parts: dict[str, dict[tuple[Site, Site, str], float]] = defaultdict(lambda: defaultdict(float))
    for attempt in run.attempts:
        timed = (process for process in attempt.processes if process.run_ns)
        sessions = list(grouped(timed, lambda process: (process.rank, process.host, process.pid)).values())
        read = sessions[:: max(math.ceil(len(sessions) / _READ_PROCESSES), 1)]
        for process in (process for own in read for process in own):
            for part, row, place, cost in process.profile.rows(with_usual_steps=False):
                if part != "steps" and (place.site or place.library_site or place.phase == "import"):
                    # A window's clock calls any work a forward pass.
                    is_guess = row and row.name == "window" and place.phase == "forward"
                    phase = "other" if is_guess else place.phase
                    parts[part][place.site, place.library_site, phase] += cost.host_ns / len(read)
    return {part: _costliest(times) for part, times in parts.items()}


def request_percentiles(run: Run) -> dict[str, int]:
    return percentiles.of(Distribution(process.request_times_ns) for process in run.processes)


def _costliest(times: dict[tuple[Site, Site, str], float]) -> list[PartLine]:
    """Each line comes once, with its longest phase, and any library's line that has most of its time."""
    by_line = grouped(times, lambda place: place[0] or place[1])
    sums = total({line: times[place]} for line, places in by_line.items() for place in places)
    found = []
    for line, time in list(sums.items())[:_LINES_A_PART]:
        places = by_line[line]
        phase = next(iter(total({place[2]: times[place]} for place in places)))
        library_site, in_library = next(iter(total({place[1]: times[place]} for place in places).items()))
        stands_out = library_site and 2 * in_library > time
        found.append(PartLine(places[0][0] or None, library_site if stands_out else None, phase, round(time)))
    return found
