"""Who waits for whom, across all groups, from each rank's last collectives."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otelprof.tables.collectives import PAIRWISE, Call, Group, ranks_in
from otelprof.tables.process import Process

# Hosts' clocks may differ by this much.
_SKEW_NS = 200_000_000
# Every rank must give these the same size and type.
_EVEN = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_LAST_CALLS, _CONTEXT, _MAX_JUDGED = 6, 16, 64

_Key = tuple[str, str, bool]


class Made(NamedTuple):
    """A call, with its rank and group."""

    rank: int
    group: Group
    call: Call


class Waits:
    def __init__(self, processes: Iterable[Process], blocked: set[int]) -> None:
        """`blocked` has the ranks that are known to be inside some collective."""
        self._trails = {each.rank: each.trail for each in processes}
        self._members: dict[_Key, set[int]] = defaultdict(set)
        self._launched: dict[tuple[_Key, int], int] = {}
        self._calls: dict[tuple[_Key, int], dict[int, Made]] = defaultdict(dict)
        for rank, trail in self._trails.items():
            for group in trail.groups:
                members = self._members[group.key]
                members.update(() if members else ranks_in(group.members), [rank])
                self._launched[group.key, rank] = group.launched
            for made in self._made_by(rank):
                if made.call.sequence:
                    self._calls[made.group.key, made.call.sequence][rank] = made
        self._absent = functools.cache(self._find_absent)
        self._behind = functools.cache(self._find_behind)
        # The collective that each waiting rank is in.
        self.inside = {
            rank: stuck for rank in self._trails if (stuck := self._stuck_in(rank, rank in blocked))
        }
        self.awaited = {
            rank: others for rank, made in self.inside.items() if (others := self._awaited_by(made))
        }
        # They are waited for, and wait for nobody.
        self.roots = sorted(self._union(self.awaited) - self.awaited.keys())

    def _made_by(self, rank: int) -> Iterator[Made]:
        trail = self._trails[rank]
        return (Made(rank, trail.groups[each.group], each) for each in trail.calls)

    def _union(self, ranks: Iterable[int]) -> set[int]:
        # Thousands of ranks in one collective share one set.
        return set().union(*{id(self.awaited[each]): self.awaited[each] for each in ranks}.values())

    def _find_absent(self, key: _Key, sequence: int) -> frozenset[int]:
        """The members that never launched it, or only once another had given up."""
        calls = self._calls[key, sequence]
        ends = [each.call.end_unix_ns for each in calls.values() if each.call.state == "failed"]
        late = {
            rank
            for rank, each in calls.items()
            if any(ends) and each.call.start_unix_ns > min(filter(None, ends)) + _SKEW_NS
        }
        return frozenset(
            late | {rank for rank in self._members[key] if self._launched.get((key, rank), 0) < sequence}
        )

    def _stuck_in(self, rank: int, is_blocked: bool) -> Made | None:
        def is_unfinished(made: Made) -> bool:
            if made.call.state != "launched":
                return made.call.state != "done"
            # A rank that has left nothing behind may have launched it.
            absent = self._absent(made.group.key, made.call.sequence) if made.call.sequence else frozenset()
            return not absent.isdisjoint(self._trails) or (bool(absent) and made.call is calls[-1].call)

        calls = list(self._made_by(rank))
        last_done = max((at for at, each in enumerate(calls) if each.call.state == "done"), default=-1)
        # A rank that has finished later ones was not held up by it, unless it is known to wait now.
        candidates = [*calls[last_done + 1 :], *(calls if is_blocked else ())]
        return next(filter(is_unfinished, candidates), None)

    def _find_behind(self, key: _Key, sequence: int) -> frozenset[int]:
        """The members that are absent, or have launched it behind one that they have not finished."""
        queued = (
            rank
            for rank, each in self._calls[key, sequence].items()
            if each.call.state == "open" and rank in self.inside and self.inside[rank].call is not each.call
        )
        return self._absent(key, sequence).union(queued)

    def _awaited_by(self, made: Made) -> frozenset[int]:
        if made.call.kind not in PAIRWISE:
            behind = self._behind(made.group.key, made.call.sequence)
            return behind - {made.rank} if made.rank in behind else behind
        members = ranks_in(made.group.members)
        return frozenset(members[made.call.peer : made.call.peer + 1] if made.call.peer >= 0 else ())

    def cycle(self) -> list[int]:
        """Where there are no roots: the ranks that wait for each other."""
        ranks = set() if self.roots else set(self.awaited)
        while (awaited := ranks & self._union(ranks)) != ranks:
            ranks = awaited
        return sorted(ranks)

    def disagreement(self) -> list[list[Made]]:
        """The first collective that ranks made differently. Those that agree are together, the most first."""
        found = []
        for calls in self._calls.values():
            alike = defaultdict(list)
            for each in calls.values():
                alike[each.call.kind, each.call.kind in _EVEN and (each.call.bytes, each.call.dtype)].append(
                    each
                )
            if len(alike) > 1:
                found.append(sorted(alike.values(), key=len, reverse=True))
        return min(found, key=lambda sides: sides[0][0].call.start_unix_ns, default=[])

    def off_their_routine(self, ranks: Iterable[int]) -> list[int]:
        """Those whose last calls differ from what followed the same calls before."""
        return [rank for rank in list(ranks)[:_MAX_JUDGED] if self.left_out_by(rank)]

    def left_out_by(self, rank: int) -> Made | None:
        """What it usually called where it first departed from its routine, lately."""
        calls = list(self._made_by(rank))
        marks = [(each.call.group, each.call.kind, each.call.bytes, each.call.site) for each in calls]

        def context(earlier: int, at: int) -> int:
            steps_back = range(1, min(earlier, _CONTEXT) + 1)
            return next(
                (back - 1 for back in steps_back if marks[earlier - back] != marks[at - back]),
                len(steps_back),
            )

        stuck = next((at for at, each in enumerate(calls) if each == self.inside.get(rank)), len(calls) - 1)
        for at in range(max(stuck + 1 - _LAST_CALLS, 2), min(stuck + 1, len(calls))):
            length, earlier = max((context(earlier, at), earlier) for earlier in range(1, at))
            if length >= min(_CONTEXT, at // 2) and marks[earlier] != marks[at]:
                return calls[earlier]
        return None
