"""All that a process knows of its run so far. Metrics and the summary are views of it."""

import bisect
import json
import threading
from collections import Counter
from dataclasses import astuple, dataclass
from typing import Any, TypedDict

from otelprof._native import DURATION_BUCKETS_NS
from otelprof.identity import Identity

# A slow step's exemplar is not replaced by an ordinary one before it has been scraped.
_SLOW_EXEMPLAR_NS = 120 * 10**9


class OpTotal(TypedDict):
    calls: int
    self_ns: int
    gpu_ns: int


class Device(TypedDict):
    busy_ns: int
    observed_ns: int


class DeviceMemory(TypedDict):
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    # 0 if unknown.
    capacity_bytes: int


class Memory(TypedDict):
    parameter_bytes: int
    gradient_bytes: int
    optimizer_state_bytes: int
    activation_bytes: int
    peak_bytes: int
    peak_op: str
    peak_module: str


class StepTotals(TypedDict):
    steps: int
    buckets: list[int]
    histogram_sum_ns: int
    phases_ns: dict[str, int]
    start_up_ns: dict[str, int]
    slow: dict[str, int]
    sampled: dict[str, int]
    ops: dict[str, OpTotal]
    kernels: dict[str, OpTotal]
    flops: int
    # Of the steps whose kernels were all recorded.
    captured_ns: int
    captured_waiting_ns: int
    # Of the latest deep step.
    memory: Memory | None
    # The first step number of each point, and its longest step.
    timeline: list[tuple[int, int]]


class Incident(TypedDict):
    kind: str
    step_name: str
    number: int
    end_unix_ns: int
    duration_ns: int
    usual_ns: int
    collective_ns: int
    cause: str
    explanation: str
    trace_id: str
    has_parent: bool


class Totals(TypedDict):
    steps: dict[str, StepTotals]
    incidents: list[Incident]
    dropped: list[tuple[str, str, int]]
    devices: dict[str, Device]
    device_memory: dict[str, DeviceMemory]
    out_of_memory: dict[str, int]
    work: dict[str, float]
    last_number: int
    last_step_unix_ns: int
    last_activity_unix_ns: int
    pause: str
    stalled: bool
    compilations: int
    stalls: int
    overhead_ns: int
    # Why recording ended early, if it did.
    fault: str


class Job(TypedDict):
    """What a process says of itself."""

    # The fields of an `Identity`.
    identity: dict[str, Any]
    dir: str
    library_path: list[str]
    # Of its control group, when it started.
    oom_kills: int
    ended_normally: bool


class Position(TypedDict):
    """Where the job's own threads last were."""

    step_name: str
    number: int
    phase: str
    in_step: bool
    trains: bool
    # On the monotonic clock.
    last_edge_ns: int


class Chunk(TypedDict):
    """Some of a trace's encoded spans."""

    trace_id: str
    name: str
    has_parent: bool
    # It is from a recorded profile.
    recorded: bool
    first: bool
    spans: int
    # The step's label, duration and end in nanoseconds, and whether it was slow.
    exemplar: tuple[str, int, int, bool] | None


@dataclass(frozen=True)
class Exemplar:
    trace_id: int
    duration_ns: int
    unix_ns: int
    slow: bool


@dataclass(frozen=True)
class Report:
    identity: Identity
    totals: Totals
    exported_spans: int
    dropped: dict[tuple[str, str], int]
    # By step label and bucket.
    exemplars: dict[tuple[str, int], Exemplar]
    ended_normally: bool


class Ledger:
    """What the exporter counts. Any thread may use it."""

    def __init__(self, saved: bytes = b"") -> None:
        exported, pending, dropped, exemplars = json.loads(saved) if saved else (0, 0, [], [])
        self._lock = threading.Lock()
        self._exported_spans: int = exported
        self._pending_spans: int = pending
        self._dropped = Counter({(what, reason): count for what, reason, count in dropped})
        self._exemplars = {(label, bucket): Exemplar(*each) for label, bucket, each in exemplars}
        self.has_changed = False

    def save(self) -> str:
        """For `collector()` in the job, and for the exporter that takes over if this one dies."""
        with self._lock:
            self.has_changed = False
            dropped = [(*key, count) for key, count in self._dropped.items()]
            exemplars = [(*key, astuple(each)) for key, each in self._exemplars.items()]
            return json.dumps([self._exported_spans, self._pending_spans, dropped, exemplars])

    def add_pending(self, spans: int) -> None:
        with self._lock:
            self._pending_spans += spans
            self.has_changed = True

    def settle(self, exported: int, lost: int, reason: str) -> None:
        with self._lock:
            self._pending_spans -= exported + lost
            self._exported_spans += exported
            self._dropped["spans", reason] += lost
            self.has_changed = True

    def write_off_pending(self) -> None:
        self.settle(0, self._pending_spans, "exporter_died")

    def add_dropped(self, what: str, reason: str, count: int = 1) -> None:
        with self._lock:
            self._dropped[what, reason] += count
            self.has_changed = True

    def add_exemplar(self, label: str, exemplar: Exemplar) -> None:
        key = (label, bisect.bisect_left(DURATION_BUCKETS_NS, exemplar.duration_ns))
        with self._lock:
            old = self._exemplars.get(key)
            if exemplar.slow or not (old and old.slow and exemplar.unix_ns - old.unix_ns < _SLOW_EXEMPLAR_NS):
                self._exemplars[key] = exemplar
                self.has_changed = True

    def report(self, identity: Identity, totals: Totals, ended_normally: bool) -> Report:
        with self._lock:
            dropped = self._dropped + Counter({(what, why): count for what, why, count in totals["dropped"]})
            return Report(
                identity, totals, self._exported_spans, dict(dropped), dict(self._exemplars), ended_normally
            )
