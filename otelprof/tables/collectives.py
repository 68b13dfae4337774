"""A process's groups and last collectives, as `native/channel/trail.cpp` writes them, and a step's sums."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct, structs

from otelprof.tables.site import NO_SITE, Site

# Each has one peer, and no sequence number.
PAIRWISE = ("send", "recv", "send_recv")
# No job has more ranks. A larger number is from a damaged file.
MAX_RANKS = 2**20


class Group(Struct, gc=False):
    name: str
    description: str
    # As in `0-12/4,15`, or empty if they are unknown.
    members: str
    is_on_device: bool
    launched: int

    @property
    def key(self) -> tuple[str, str, bool]:
        """The same on each of its ranks."""
        return self.name, self.members, self.is_on_device

    @property
    def title(self) -> str:
        if self.description == "default_pg":
            return "the default group"
        return f"group {self.name if self.description in ('', 'undefined') else self.description}"


@functools.lru_cache(maxsize=4096)
def ranks_in(members: str) -> tuple[int, ...]:
    runs = re.findall(r"(\d+)(?:-(\d+))?(?:/([1-9]\d*))?", members)
    return tuple(
        rank
        for first, last, stride in runs
        for rank in range(int(first), min(int(last or first) + 1, MAX_RANKS), int(stride or 1))
    )


class Call(Struct, array_like=True, gc=False):
    # Its index in the trail's groups.
    group: int
    sequence: int
    kind: str
    # `open`, `done`, `failed`, or `launched` if only its device knows.
    state: str
    # The larger of its input and its output.
    bytes: int = 0
    dtype: str = ""
    sizes: list[int] = []
    # Within the group, or -1.
    peer: int = -1
    site: Site = NO_SITE
    start_unix_ns: int = 0
    end_unix_ns: int = 0
    step: int | None = None
    phase: str = ""


class Trail(Struct):
    groups: list[Group] = []
    # Oldest first.
    calls: list[Call] = []

    def __post_init__(self) -> None:
        if any(not 0 <= each.group < len(self.groups) for each in self.calls):
            raise ValueError("a collective has no group")

    def with_progress(self, earlier: "Trail", unfinished: dict[str, int]) -> "Trail":
        """`unfinished` counts, by group, the collectives of `earlier` that the device had not finished."""
        launched = {each.key: each.launched for each in earlier.groups}

        def state(call: Call) -> str:
            group = self.groups[call.group]
            if call.state != "launched" or not 0 < call.sequence <= launched.get(group.key, 0):
                return call.state
            return "open" if call.sequence > launched[group.key] - unfinished.get(group.name, 0) else "done"

        return Trail(self.groups, [structs.replace(each, state=state(each)) for each in self.calls])


class Sums(Struct, array_like=True, gc=False):
    """See `native/totals/collectives.h`. In a coarse row, `times_ns` is as if each step were the fastest."""

    group: str
    kind: str
    group_size: int
    calls: int
    bytes: int
    time_ns: int
    times_ns: list[int]


def summed_collectives(rows: Iterable[tuple[int, list[Sums]]]) -> list[Sums]:
    """Each row has its number of steps."""
    alike: dict[tuple[str, str], list[tuple[int, Sums]]] = defaultdict(list)
    for steps, own in rows:
        for each in own:
            alike[each.group, each.kind].append((max(steps, 1), each))
    found = []
    for key, parts in alike.items():
        all_steps = sum(steps for steps, _ in parts)
        times = [[time / steps for time in each.times_ns] for steps, each in parts]
        times = times if len(set(map(len, times))) == 1 else [[sum(each)] for each in times]
        is_timed = all(each.time_ns for _, each in parts)
        found.append(
            Sums(
                *key,
                parts[0][1].group_size,
                sum(each.calls for _, each in parts),
                sum(each.bytes for _, each in parts),
                sum(each.time_ns for _, each in parts) if is_timed else 0,
                [round(all_steps * min(each)) for each in zip(*times, strict=True)] if is_timed else [],
            )
        )
    return found
