"""A run: its processes, each with its totals and its tables."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import field

from otelprof.core.identity import CompiledFrame
from otelprof.model.attempts import attempts_of
from otelprof.model.collectives import Trail
from otelprof.model.costs import Costs
from otelprof.model.finding import Found
from otelprof.model.memory import Peak
from otelprof.model.rows import OpRow, Row
from otelprof.model.samples import Sample, Sampled, add_samples
from otelprof.model.totals import FailedAllocation, Totals


class NoRun(Exception):
    pass


class Tables:
    """A process's rows. These are in memory, and `store` reads them from files when they are asked for."""

    def __init__(self, steps: Sequence[Row] = (), ops: Sequence[OpRow] = ()) -> None:
        self._steps, self._ops = steps, ops

    def steps(self) -> Iterator[Row]:
        """Each step once, oldest first. Coarse rows stand in for those whose own are gone."""
        return iter(self._steps)

    def coarse(self, name: str) -> list[Row]:
        """The timed steps of this name, in a few hundred rows."""
        return [row for row in self._steps if row.name == name and row.outcome != "start_up"]

    def ops(self) -> Iterator[OpRow]:
        return iter(self._ops)

    def sampled(self, name: str) -> list[Sample]:
        """Each call gives new ones."""
        return add_samples({}, (row for row in self._steps if row.name == name)).get(name, Sampled()).samples

    def trace_files(self) -> list[Path]:
        """Oldest first."""
        return []


class Process(Totals, kw_only=True, dict=True):
    """Each start of otelprof in a process is one of these."""

    run_id: str
    scheduler_id: str = ""
    attempt: int = 0
    service: str
    # Empty for a trace file.
    torch_version: str
    rank: int
    local_rank: int | None = None
    world_size: int
    host: str
    pid: int
    start_unix_ns: int
    finished: bool
    bucket_bounds_ns: list[int]
    exported_spans: int
    otelprof_version: str = ""
    python_version: str = ""
    device_name: str = ""
    peak_flops: float = 0
    peak_bandwidth: float = 0
    compiled_frames: tuple[CompiledFrame, ...] = ()
    costly_settings: tuple[str, ...] = ()
    has_expandable_segments: bool = False
    optimizer: str = ""
    profiled_since: int | None = None
    threads: int = 0
    cores: float = 0
    # Only its exporter has seen every step.
    history_findings: list[Found] = []
    # By the steps' name.
    costs: dict[str, Costs] = {}

    trail: Trail = field(default_factory=Trail)
    # The kind of file that it stands for, if that holds no steps.
    source: str = ""
    # These two are a snapshot's.
    peaks: list[Peak] = []
    failed_allocation: FailedAllocation | None = None

    tables = Tables()

    @classmethod
    def of_file(cls, source: str, service: str, **known: Any) -> "Process":
        tables = ("steps", "devices", "device_memory", "out_of_memory", "work")
        counts = (
            "last_number last_step_unix_ns last_activity_unix_ns compilations stalls overhead_ns "
            "exported_spans"
        )
        empty: dict[str, Any] = {key: {} for key in tables} | {
            key: [] for key in ("incidents", "dropped", "bucket_bounds_ns")
        }
        empty |= dict.fromkeys([*counts.split(), "rank", "pid", "start_unix_ns"], 0) | {
            "pause": "",
            "torch_version": "",
        }
        empty |= {"host": "unknown", "world_size": 1, "stalled": False, "finished": True}
        return cls(run_id=service, service=service, source=source, **empty | known)

    def __post_init__(self) -> None:
        if any(len(each.buckets) != len(self.bucket_bounds_ns) + 1 for each in self.steps.values()):
            raise ValueError("its histogram does not match its bounds")

    @functools.cached_property
    def time_ns(self) -> int:
        """After start-up. It is never 0. Windows overlap any other steps."""
        steps = [each for name, each in self.steps.items() if name != "window"] or self.steps.values()
        return max(sum(sum(each.phases_ns.values()) - sum(each.start_up_ns.values()) for each in steps), 1)

    @property
    def kept_waiting(self) -> float:
        """The share of its time in which the host kept it from running."""
        return min(sum(self.host_waits_ns.values()) / self.time_ns, 1)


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
