"""What a process and its exporter have counted so far. Metrics are a view of it."""

import bisect
import json
import platform
import threading
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, cast

import msgspec

from otelprof._native import DURATION_BUCKETS_NS
from otelprof.analysis.claims.candidate import Finding
from otelprof.core.identity import Identity
from otelprof.core.version import __version__
from otelprof.export.totals import Totals
from otelprof.ingest.stored.summaries import FORMAT
from otelprof.tables import encoding
from otelprof.tables.collectives import Trail
from otelprof.tables.devices import Clocks

# A slow step's exemplar is not replaced by an ordinary one before it has been scraped.
_SLOW_EXEMPLAR_NS = 120 * 10**9
_CALLS_OF_A_HEALTHY_RUN = 16


class Exemplar(NamedTuple):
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
    # As the exporter last made them.
    findings: list[Finding]
    collective_ns: dict[str, int]
    ending: Ending | None = None
    trail: Trail = field(default_factory=Trail)

    def as_stored(self, service: str, finished: bool, **more: object) -> bytes:
        """The summary file: the last values of the counters, and `more` fields of a `Process`."""
        identity = asdict(self.identity)
        del identity["application_service"]
        has_trouble = any(incident.kind != "slow" for incident in self.totals.incidents)
        calls = self.trail.calls if has_trouble else self.trail.calls[-_CALLS_OF_A_HEALTHY_RUN:]
        return encoding.ENCODER.encode(
            {
                "format": FORMAT,
                **msgspec.structs.asdict(self.totals),
                **identity,
                "service": service,
                "dropped": [(*key, count) for key, count in self.dropped.items()],
                "otelprof_version": __version__,
                # An exporter runs on its job's Python.
                "python_version": platform.python_version() if self.identity.torch_version else "",
                "finished": finished,
                "exported_spans": self.exported_spans,
                "trail": Trail(self.trail.groups, calls),
                **more,
            }
        )


class ExportCounts:
    """What the exporter counts. Any thread may use it."""

    def __init__(self, saved: bytes = b"") -> None:
        exported, pending, pending_rows, dropped, exemplars, findings, clocks, cpu_ns, answer = (
            json.loads(saved) if saved else (0, 0, {}, [], [], [], None, 0, (0, ""))
        )
        self.is_resumed = bool(saved)
        self._lock = threading.Lock()
        self._exported_spans: int = exported
        self._pending_spans: int = pending
        # By the name of their loss, the rows that are not on disk yet.
        self._pending_rows: Counter[str] = Counter(pending_rows)
        self._cpu_ns: int = cpu_ns
        self._dropped = Counter({(what, reason): count for what, reason, count in dropped})
        self._exemplars = {(name, label, bucket): Exemplar(*each) for name, label, bucket, each in exemplars}
        self.findings = msgspec.convert(findings, list[Finding], dec_hook=encoding.site_from_json)
        self.clocks = msgspec.convert(clocks, Clocks) if clocks else None
        # The number of the job's last request for its tables, and those tables. See `daemon.packing`.
        self.answer: tuple[int, str] = cast("tuple[int, str]", tuple(answer))
        self.has_changed = False
        # By the group's name.
        self.collective_ns: dict[str, int] = {}

    def save(self) -> str:
        """For `collector()` in the job, and for the exporter that takes over if this one dies."""
        with self._lock:
            self.has_changed = False
            dropped = [(*key, count) for key, count in self._dropped.items()]
            exemplars = [(*key, each) for key, each in self._exemplars.items()]
            return json.dumps(
                [
                    self._exported_spans,
                    self._pending_spans,
                    self._pending_rows,
                    dropped,
                    exemplars,
                    msgspec.to_builtins(self.findings, enc_hook=encoding.site_to_json),
                    msgspec.to_builtins(self.clocks),
                    self._cpu_ns,
                    self.answer,
                ]
            )

    def set_findings(self, findings: list[Finding]) -> None:
        with self._lock:
            self.findings = findings
            self.has_changed = True

    def set_answer(self, request: int, packed: str) -> None:
        with self._lock:
            self.answer = request, packed
            self.has_changed = True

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

    def add_pending_rows(self, what: str, rows: int) -> None:
        with self._lock:
            self._pending_rows[what] += rows
            self.has_changed = True

    def drop_pending(self) -> None:
        self.finish(0, self._pending_spans, "exporter_died")
        for what, rows in list(self._pending_rows.items()):
            self.add_pending_rows(what, -rows)
            self.add_dropped(what, "exporter_died", rows)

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
        totals = encoding.decoder(Totals).decode(totals_json)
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
                self.findings,
                collective_ns=self.collective_ns,
            )
