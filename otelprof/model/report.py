"""All that a process knows of its run so far. Metrics and the summary are views of it."""

import bisect
import json
import platform
import threading
from collections import Counter
from dataclasses import asdict, astuple, dataclass, field
from typing import NamedTuple

import msgspec

from otelprof._native import DURATION_BUCKETS_NS
from otelprof.core.identity import Identity
from otelprof.core.version import __version__
from otelprof.model.collectives import Trail
from otelprof.model.costs import Costs
from otelprof.model.finding import Found
from otelprof.model.run import Process
from otelprof.model.totals import Clocks, Totals

# A slow step's exemplar is not replaced by an ordinary one before it has been scraped.
_SLOW_EXEMPLAR_NS = 120 * 10**9
_CALLS_OF_A_HEALTHY_RUN = 16


@dataclass(frozen=True)
class Exemplar:
    trace_id: int
    # The value in its histogram.
    duration_ns: int
    unix_ns: int
    slow: bool


class Ending(NamedTuple):
    """Of a process that did not finish."""

    # `died`, `failed`, `lost_peer` or `terminated`. The last two are what becomes of the other ranks.
    how: str
    phase: str
    site: str


@dataclass(frozen=True, eq=False)
class Report:
    identity: Identity
    totals: Totals
    exported_spans: int
    dropped: dict[tuple[str, str], int]
    # By histogram, step label and bucket.
    exemplars: dict[tuple[str, str, int], Exemplar]
    ended_normally: bool
    # Those that need the history, which only the exporter has.
    findings: list[Found]
    collective_ns: dict[str, int]
    ending: Ending | None = None
    trail: Trail = field(default_factory=Trail)
    costs: dict[str, Costs] = field(default_factory=dict)

    def as_process(self, service: str, finished: bool) -> Process:
        fields = msgspec.structs.asdict(self.totals) | asdict(self.identity)
        del fields["application_service"]
        fields.update(service=service, dropped=[(*key, count) for key, count in self.dropped.items()])
        has_trouble = any(each.kind != "slow" for each in self.totals.incidents)
        return Process(
            **fields,
            otelprof_version=__version__,
            # An exporter runs on its job's Python.
            python_version=platform.python_version() if self.identity.torch_version else "",
            finished=finished,
            bucket_bounds_ns=DURATION_BUCKETS_NS,
            exported_spans=self.exported_spans,
            history_findings=self.findings,
            costs=self.costs,
            trail=self.trail
            if has_trouble
            else Trail(self.trail.groups, self.trail.calls[-_CALLS_OF_A_HEALTHY_RUN:]),
        )


class ExportCounts:
    """What the exporter counts. Any thread may use it."""

    def __init__(self, saved: bytes = b"") -> None:
        exported, pending, dropped, exemplars, findings, clocks, cpu_ns = (
            json.loads(saved) if saved else (0, 0, [], [], [], None, 0)
        )
        self.is_resumed = bool(saved)
        self._lock = threading.Lock()
        self._exported_spans: int = exported
        self._pending_spans: int = pending
        self._cpu_ns: int = cpu_ns
        self._dropped = Counter({(what, reason): count for what, reason, count in dropped})
        self._exemplars = {(name, label, bucket): Exemplar(*each) for name, label, bucket, each in exemplars}
        self._findings = msgspec.convert(findings, list[Found])
        self.clocks = msgspec.convert(clocks, Clocks) if clocks else None
        self.has_changed = self._has_new_findings = False
        # By the group's name.
        self.collective_ns: dict[str, int] = {}
        self.costs: dict[str, Costs] = {}

    def save(self) -> str:
        """For `collector()` in the job, and for the exporter that takes over if this one dies."""
        with self._lock:
            self.has_changed = False
            dropped = [(*key, count) for key, count in self._dropped.items()]
            exemplars = [(*key, astuple(each)) for key, each in self._exemplars.items()]
            return json.dumps(
                [
                    self._exported_spans,
                    self._pending_spans,
                    dropped,
                    exemplars,
                    msgspec.to_builtins(self._findings),
                    msgspec.to_builtins(self.clocks),
                    self._cpu_ns,
                ]
            )

    def set_findings(self, findings: list[Found]) -> None:
        with self._lock:
            self._has_new_findings |= not {each.kind for each in findings} <= {
                each.kind for each in self._findings
            }
            self._findings = findings
            self.has_changed = True

    def take_new_findings(self) -> bool:
        """Whether one of a new kind has been set since the last call."""
        with self._lock:
            has_new, self._has_new_findings = self._has_new_findings, False
            return has_new

    def set_clocks(self, clocks: Clocks) -> None:
        with self._lock:
            self.clocks = clocks
            self.has_changed = True

    def add_cpu_time(self, nanoseconds: int) -> None:
        with self._lock:
            self._cpu_ns += nanoseconds
            self.has_changed = True

    def add_pending(self, spans: int) -> None:
        with self._lock:
            self._pending_spans += spans
            self.has_changed = True

    def finish(self, exported: int, lost: int, reason: str) -> None:
        with self._lock:
            self._pending_spans -= exported + lost
            self._exported_spans += exported
            self._dropped["spans", reason] += lost
            self.has_changed = True

    def drop_pending(self) -> None:
        self.finish(0, self._pending_spans, "exporter_died")

    def add_dropped(self, what: str, reason: str, count: int = 1) -> None:
        with self._lock:
            self._dropped[what, reason] += count
            self.has_changed = True

    def add_exemplar(self, histogram: str, label: str, exemplar: Exemplar) -> None:
        key = (histogram, label, bisect.bisect_left(DURATION_BUCKETS_NS, exemplar.duration_ns))
        with self._lock:
            old = self._exemplars.get(key)
            if exemplar.slow or not (old and old.slow and exemplar.unix_ns - old.unix_ns < _SLOW_EXEMPLAR_NS):
                self._exemplars[key] = exemplar
                self.has_changed = True

    def report(self, identity: Identity, totals_json: str | bytes, ended_normally: bool) -> Report:
        totals = msgspec.json.decode(totals_json, type=Totals)
        with self._lock:
            totals.clocks, totals.exporter_cpu_ns = self.clocks, self._cpu_ns
            dropped = self._dropped + Counter({(what, why): count for what, why, count in totals.dropped})
            return Report(
                identity,
                totals,
                self._exported_spans,
                dict(dropped),
                dict(self._exemplars),
                ended_normally,
                self._findings,
                collective_ns=self.collective_ns,
                costs=self.costs,
            )
