"""A run: the processes of one launch of a job."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from otelprof.tables.attempts import attempts_of
from otelprof.tables.process import Process


class NoRun(Exception):
    pass


class Run:
    def __init__(self, processes: Iterable[Process], is_whole: bool = True) -> None:
        self.processes = sorted(
            processes, key=lambda each: (each.rank, each.start_unix_ns, each.host, each.pid)
        )
        self.first = self.processes[0]
        self.world_size = max(each.world_size for each in self.processes)
        # Otherwise it is one process's own view, and other ranks are not missing.
        self.is_whole = is_whole
        self.by_rank: dict[int, list[Process]] = defaultdict(list)
        for process in self.processes:
            self.by_rank[process.rank].append(process)
        # What a share is a share of. Ranks run side by side, and the steps of one rank's processes add up.
        self.time_ns = max(sum(each.time_ns for each in own) for own in self.by_rank.values())
        self.attempts = attempts_of(self.processes)
        for earlier, later in itertools.pairwise(self.attempts):
            self.time_ns += round(
                earlier.parts_ns.get("after_last_step", 0) + later.gap_ns + later.parts_ns.get("start_up", 0)
            )

    def trace_files(self) -> list[Path]:
        return list(dict.fromkeys(file for each in self.processes for file in each.tables.trace_files()))
