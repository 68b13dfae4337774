"""The thread that makes requests of the traces in the pipeline's bounded queue, for each destination."""

import math
import threading
import time
from dataclasses import dataclass, field

from otelprof import _native, log
from otelprof.cost import Charge, Meter
from otelprof.export.destination import Destination, Request
from otelprof.export.envelope import Envelope
from otelprof.export.standard import Settings
from otelprof.export.transport import Sink
from otelprof.report import Exemplar, Ledger, Trace

_REQUEST_BYTES = 2**20
_LINGER_SECONDS = 0.2
_LONGEST_WAIT_SECONDS = 60
_POLL_SECONDS = 0.5
# Backends do not find spans that arrive much later than this.
_PATIENCE_SECONDS = 300


@dataclass
class _Batch:
    chunks: list[bytes] = field(default_factory=list)
    size: int = 0
    spans: int = 0
    exemplars: list[tuple[str, Exemplar]] = field(default_factory=list)
    send_at: float = math.inf


class _Tally:
    """A request's spans count as exported once every destination has them."""

    def __init__(self, batch: _Batch, destinations: int, ledger: Ledger) -> None:
        self._spans, self._exemplars = batch.spans, batch.exemplars
        self._ledger = ledger
        self._lock = threading.Lock()
        self._awaited = destinations
        self._worst = 0, ""

    def settle(self, lost: int, reason: str) -> None:
        with self._lock:
            self._worst = lost, reason = max(self._worst, (lost, reason))
            self._awaited -= 1
            if self._awaited:
                return
        self._ledger.add_exported(self._spans - lost)
        self._ledger.add_dropped("spans", reason, lost)
        if not lost:
            for label, exemplar in self._exemplars:
                self._ledger.add_exemplar(label, exemplar)


class Sender:
    def __init__(
        self,
        pipeline: _native.Pipeline,
        sinks: dict[str, Sink],
        envelope: Envelope,
        settings: Settings,
        ledger: Ledger,
        patience: float | None = None,
    ) -> None:
        """A caller that can wait for the destinations says for how many seconds. It has no job to charge."""
        self.envelope = envelope
        self._caller_waits = patience is not None
        self._charge: Charge = (lambda _: None) if self._caller_waits else pipeline.charge
        self._changed = threading.Condition()
        patience = _PATIENCE_SECONDS if patience is None else patience
        self._destinations = [
            Destination(name, sink, patience, self._charge, self._changed) for name, sink in sinks.items()
        ]
        self._pipeline = pipeline
        self._settings = settings
        self._ledger = ledger
        self._batch = _Batch()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="otelprof-batch", daemon=True)
        self._thread.start()

    def wait_for_room(self) -> bool:
        """False if waiting has not helped."""
        while self._has_hope() and not self._pipeline.wait_until_taken(0.1) and self._thread.is_alive():
            pass
        return self._has_hope() and self._thread.is_alive()

    def wait_until_sent(self) -> bool:
        """The pipeline has stopped. False if waiting has not helped."""
        while self._has_hope() and self._thread.is_alive():
            self._thread.join(0.1)
        with self._changed:
            while self._has_hope() and not all(each.is_idle for each in self._destinations):
                self._changed.wait(_POLL_SECONDS)
        return self._has_hope()

    def close(self, deadline: float) -> None:
        """The pipeline has stopped. What cannot be sent by the deadline is counted as dropped."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join(max(deadline - time.monotonic(), 0.2))
        for each in self._destinations:
            each.hurry(deadline)
        for each in self._destinations:
            each.close()

    def _has_hope(self) -> bool:
        return not any(each.has_given_up for each in self._destinations)

    def _may_take_more(self) -> bool:
        """Traces wait in the pipeline's queue, unless that would let one that is away starve the others."""
        idle = [each.is_idle for each in self._destinations]
        if self._stopping or all(idle):
            return True
        excused = (each.is_idle or each.is_away for each in self._destinations)
        return not self._caller_waits and any(idle) and all(excused)

    def _run(self) -> None:
        with log.contained("exporting traces"):
            meter = Meter(self._charge)
            while not self._pipeline.traces_exhausted():
                with self._changed:
                    while not self._may_take_more():
                        self._changed.wait(_POLL_SECONDS)
                linger = min(self._batch.send_at - time.monotonic(), _LONGEST_WAIT_SECONDS)
                trace = self._pipeline.next_trace(max(linger, 0))
                if trace and self._settings.samples(trace["id"], trace["name"], trace["has_parent"]):
                    self._gather(trace)
                if time.monotonic() >= self._batch.send_at:
                    self._dispatch()
                    if not self._stopping:
                        meter.settle()
            self._dispatch()

    def _gather(self, trace: Trace) -> None:
        if not self._stopping:
            for each in self._destinations:
                each.trim()
        for chunk, spans in trace["chunks"]:
            if self._batch.size + len(chunk) > _REQUEST_BYTES:
                self._dispatch()
            self._batch.send_at = min(self._batch.send_at, time.monotonic() + _LINGER_SECONDS)
            self._batch.chunks.append(chunk)
            self._batch.size += len(chunk)
            self._batch.spans += spans
        if trace["exemplar"]:
            label, duration, end, slow = trace["exemplar"]
            self._batch.exemplars.append((label, Exemplar(trace["id"], duration, end, slow)))

    def _dispatch(self) -> None:
        batch, self._batch = self._batch, _Batch()
        if batch.chunks:
            tally = _Tally(batch, len(self._destinations), self._ledger)
            request = Request(self.envelope.request(batch.chunks), batch.spans, tally.settle)
            for each in self._destinations:
                each.add(request)
