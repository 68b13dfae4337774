"""Bounds the process groups in a run's files. A few bytes can name a million ranks, which findings list."""

import re

from otelprof.ingest.bounded import TooLarge
from otelprof.tables.collectives import MAX_RANKS, Trail

# A job of 100,000 ranks can divide them into groups in 40 ways.
_MAX_MEMBERS = 4 * MAX_RANKS


class MemberCount:
    """The members of all the different groups of one run."""

    def __init__(self) -> None:
        self._counted: set[tuple[str, str, bool]] = set()
        self._members = 0

    def add(self, trail: Trail) -> None:
        """Raises `TooLarge`, and counts nothing, if the trail's groups would bring too many."""
        new_keys = {group.key for group in trail.groups} - self._counted
        members = self._members
        for _, text, _ in new_keys:
            members += _count(text)
            if members > _MAX_MEMBERS:
                raise TooLarge(f"its process groups have over {_MAX_MEMBERS:,} members in all")
        self._counted |= new_keys
        self._members = members


def _count(members: str) -> int:
    """The length of `ranks_in(members)`, without making the ranks."""
    return sum(
        len(range(int(first), min(int(last or first) + 1, MAX_RANKS), int(stride or 1)))
        for first, last, stride in re.findall(r"(\d+)(?:-(\d+))?(?:/([1-9]\d*))?", members)
    )
