"""All the steps of a process in a fixed space."""

import itertools
from collections import deque
from collections.abc import Iterable

from msgspec import Struct

from otelprof.model.finding import Found
from otelprof.model.rows import UNTIMED, Row, summed

_MAX_NAMES = 32
# The most coarse rows and recent ones: for the first few step names, and for the others.
_FEW_NAMES, _MUCH_ROOM, _LITTLE_ROOM = 4, (256, 2000), (64, 200)
_MAX_UNSUMMED = 512


class History(Struct):
    """The steps of one name. A row holds those whose numbers give the same quotient by `width`, so that the
    rows of different ranks join. Whenever there are too many, that doubles.
    """

    name: str
    rows: list[Row] = []
    width: int = 1
    # The steps of the last row, while more may come. The first of these may be a sum.
    open: list[Row] = []

    def add(self, row: Row, most: int = _MUCH_ROOM[0]) -> None:
        while self.open and self._place(row) != self._place(self.open[0]):
            self.rows, self.open = self.coarse(), []
            if len(self.rows) >= most:
                self.width *= 2
                self.rows = [summed(list(each)) for _, each in itertools.groupby(self.rows, self._place)]
                self.open = [self.rows.pop()]
        self.open = [summed(self.open)] if len(self.open) >= _MAX_UNSUMMED else self.open
        self.open.append(row)

    def _place(self, row: Row) -> int:
        return abs(row.number) // self.width

    def folded(self) -> "History":
        return History(self.name, self.rows, self.width, [summed(self.open)] if self.open else [])

    def coarse(self) -> list[Row]:
        return [*self.rows, summed(self.open)] if self.open else self.rows


class Past(Struct):
    """What the findings about the steps of one name over time are made from."""

    name: str
    coarse: list[Row]
    recent: list[Row]
    # Of all the process's steps.
    whole_ns: int
    # What was found the last time.
    known: list[Found] = []
    # In bytes, if they are known.
    free_on_host: int | None = None
    device_capacity: int = 0
    ranks_on_host: int = 1
    # The step from which torch.profiler has been recording.
    profiled_since: int | None = None


class Histories:
    def __init__(self, earlier: Iterable[History] = ()) -> None:
        self.by_name = {each.name: each for each in earlier}
        self._recent: dict[str, deque[Row]] = {}

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            is_new = row.name not in self._recent
            if row.name == "window" or row.outcome in UNTIMED or (is_new and len(self._recent) == _MAX_NAMES):
                continue
            if is_new:
                self.by_name.setdefault(row.name, History(row.name))
                self._recent[row.name] = deque(
                    maxlen=_MUCH_ROOM[1] if len(self._recent) < _FEW_NAMES else _LITTLE_ROOM[1]
                )
            recent = self._recent[row.name]
            recent.append(row)
            self.by_name[row.name].add(
                row, (_MUCH_ROOM if recent.maxlen == _MUCH_ROOM[1] else _LITTLE_ROOM)[0]
            )

    def recent(self, name: str) -> list[Row]:
        return list(self._recent.get(name, ()))

    def pasts(self) -> list[Past]:
        coarse = {name: each.coarse() for name, each in self.by_name.items()}
        whole = sum(sum(row.phases_ns.values()) for rows in coarse.values() for row in rows)
        return [Past(name, rows, self.recent(name), max(whole, 1)) for name, rows in coarse.items()]
