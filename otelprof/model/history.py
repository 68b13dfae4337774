"""A run's steps over time: a row for each, as `native/session/rows.cpp` writes it, and sums by period."""

import statistics
from collections import deque
from collections.abc import Iterable, Mapping

from msgspec import Struct, field

from otelprof.model.totals import Line

_MAX_PERIODS = 256
_MAX_RECENT_ROWS = 2000
_MAX_KEYS = 24
_MAX_TIMES = 512
# Outcomes whose time says nothing of a step. An untimed one has only its time on the host.
UNTIMED = ("start_up", "failed", "untimed")


class Row(Struct, gc=False):
    number: int
    name: str
    end_unix_ns: int
    # Without evaluation, checkpoints and idle time.
    time_ns: int
    # Empty for a usual step. Otherwise one of `UNTIMED`, or the cause of a slow step.
    outcome: str = ""
    # Steps of different kinds differ by design.
    kind: tuple[int, ...] = ()
    phases_ns: dict[str, int] = {}
    cpu_ns: int = 0
    waits_ns: dict[str, int] = {}
    resident_bytes: int = 0
    device_bytes: int = 0
    # Of the model's inputs.
    elements: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    # Set if an epoch began, to the workers that were started for it.
    epoch_workers: int | None = None
    evaluated_a_loader: bool = False
    lines: list[Line] = []
    # The costliest, if its ops were recorded.
    ops_ns: dict[str, int] = {}
    # The line that most allocated more than it freed, if that was recorded.
    kept_bytes: dict[str, int] = {}
    # The part of its time in which its device was busy, and the host's speed did not matter.
    device_ns: int = 0


class Period(Struct, gc=False):
    """Steps that follow each other. Its tables are sums over those steps."""

    first: int
    last: int
    steps: int
    end_unix_ns: int
    # Their median. That of two periods which have been merged is the mean of theirs.
    typical_ns: float
    elements: float
    cpu_ns: int
    # The least that was held.
    resident_bytes: int
    device_bytes: int
    phases_ns: dict[str, int]
    waits_ns: dict[str, int]
    # Of the step's own thread.
    sites_ns: dict[str, int]
    recorded: int
    ops_ns: dict[str, int]

    @classmethod
    def of(cls, row: Row) -> "Period":
        sites: dict[str, int] = {}
        for line in row.lines:
            if not line.thread:
                sites[line.site] = sites.get(line.site, 0) + line.time_ns
        return cls(
            row.number,
            row.number,
            1,
            row.end_unix_ns,
            row.time_ns,
            # The time of a generation follows from its output more than from its prompt.
            row.output_tokens or row.input_tokens or row.elements,
            row.cpu_ns,
            row.resident_bytes,
            row.device_bytes,
            dict(row.phases_ns),
            dict(row.waits_ns),
            sites,
            int(bool(row.ops_ns)),
            dict(row.ops_ns),
        )

    def extend(self, later: "Period") -> None:
        self.typical_ns += (later.typical_ns - self.typical_ns) * later.steps / (self.steps + later.steps)
        self.steps += later.steps
        self.recorded += later.recorded
        self.elements += later.elements
        self.cpu_ns += later.cpu_ns
        self.last, self.end_unix_ns = later.last, later.end_unix_ns
        self.resident_bytes = min(self.resident_bytes or later.resident_bytes, later.resident_bytes)
        self.device_bytes = min(self.device_bytes or later.device_bytes, later.device_bytes)
        _add(self.phases_ns, later.phases_ns)
        _add(self.waits_ns, later.waits_ns)
        _add(self.sites_ns, later.sites_ns)
        _add(self.ops_ns, later.ops_ns)


def _add(sums: dict[str, int], more: Mapping[str, int]) -> None:
    for key, time in more.items():
        sums[key] = sums.get(key, 0) + time
    if len(sums) > 2 * _MAX_KEYS:
        for key in sorted(sums, key=sums.__getitem__)[:-_MAX_KEYS]:
            del sums[key]


class Periods(Struct):
    """All steps of one name in a fixed space. Whenever it fills, each period stands for twice as many."""

    periods: list[Period] = []
    steps_a_period: int = 1
    # Some of the last period's times, spread evenly over it.
    times_ns: list[int] = []

    def add(self, row: Row) -> None:
        is_full = not self.periods or self.periods[-1].steps >= self.steps_a_period
        if is_full and len(self.periods) == _MAX_PERIODS:
            for earlier, later in zip(self.periods[::2], self.periods[1::2], strict=True):
                earlier.extend(later)
            self.periods, self.steps_a_period = self.periods[::2], 2 * self.steps_a_period
        if is_full:
            self.periods.append(Period.of(row))
            self.times_ns = []
        else:
            self.periods[-1].extend(Period.of(row))
        last = self.periods[-1]
        if (last.steps - 1) % max(self.steps_a_period // _MAX_TIMES, 1) == 0:
            self.times_ns.append(row.time_ns)
        if last.steps == self.steps_a_period:
            self.settle()

    def settle(self) -> None:
        """Makes the last period's time a median too."""
        if self.periods:
            self.periods[-1].typical_ns = statistics.median(self.times_ns)


class Pauses(Struct):
    """The steps that held one kind of pause."""

    first: int
    last: int = 0
    steps: int = 0
    time_ns: int = 0


class History(Struct):
    """What the findings about one step name are made from."""

    name: str
    whole: Periods = field(default_factory=Periods)
    # The last one only.
    kept_bytes: dict[str, int] = {}
    wall_ns: int = 0
    pauses: dict[str, Pauses] = {}
    evaluated_a_loader: bool = False


class Histories:
    """The few step names that came first, each with its recent rows."""

    _MAX_NAMES = 4

    def __init__(self, earlier: Iterable[History] = ()) -> None:
        self.by_name = {each.name: each for each in earlier}
        self.recent: dict[str, deque[Row]] = {}

    def add(self, row: Row) -> None:
        if row.name == "window" or row.outcome in UNTIMED:
            return
        if row.name not in self.by_name and len(self.by_name) < self._MAX_NAMES:
            self.by_name[row.name] = History(row.name)
        if history := self.by_name.get(row.name):
            history.whole.add(row)
            history.kept_bytes = row.kept_bytes or history.kept_bytes
            history.wall_ns += sum(row.phases_ns.values())
            history.evaluated_a_loader |= row.evaluated_a_loader
            for phase in row.phases_ns.keys() & {"eval", "checkpoint"}:
                pauses = history.pauses.setdefault(phase, Pauses(row.number))
                pauses.last = row.number
                pauses.steps += 1
                pauses.time_ns += row.phases_ns[phase]
            if row.name not in self.recent:
                self.recent[row.name] = deque(maxlen=_MAX_RECENT_ROWS)
            self.recent[row.name].append(row)
