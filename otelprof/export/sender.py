"""The thread that takes traces from the pipeline's bounded queue to their destinations."""

import math
import threading
import time
from dataclasses import dataclass, field

from otelprof import _native, log
from otelprof.cost import Meter
from otelprof.export.destination import Destination, Request
from otelprof.export.envelope import Envelope
from otelprof.export.standard import Settings
from otelprof.export.transport import Sink, stay_out_of_traces
from otelprof.report import Exemplar, Ledger, Trace

_REQUEST_BYTES = 2**20
_LINGER_SECONDS = 0.2
_LONGEST_WAIT_SECONDS = 60
# Backends do not find spans that arrive much later than this.
_PATIENCE_SECONDS = 300


@dataclass
class _Batch:
    chunks: list[bytes] = field(default_factory=list)
    size: int = 0
    spans: int = 0
    exemplars: list[tuple[str, Exemplar]] = field(default_factory=list)
    send_at: float = math.inf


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
        """A caller that can wait for the destinations says for how many seconds."""
        self.envelope = envelope
        self._caller_waits = patience is not None
        self._destinations = [
            Destination(name, sink, _PATIENCE_SECONDS if patience is None else patience)
            for name, sink in sinks.items()
        ]
        self._pipeline = pipeline
        self._settings = settings
        self._ledger = ledger
        self._batch = _Batch()
        self._stopping = threading.Event()
        self._deadline = math.inf
        # Under the lock: spans that have left the queue and are not yet counted either way.
        self._lock = threading.Lock()
        self._in_hand = 0
        self._written_off = False
        self._thread = threading.Thread(target=self._run, name="otelprof-send", daemon=True)
        self._thread.start()

    def wait_for_room(self) -> bool:
        """False if waiting has not helped."""
        while not self._pipeline.wait_until_taken(0.1) and self._thread.is_alive():
            pass
        return self._thread.is_alive()

    def wait_until_sent(self) -> bool:
        """The pipeline has stopped. False if waiting has not helped."""
        self._thread.join()
        return not self._waited_in_vain()

    def close(self, deadline: float) -> None:
        """The pipeline has stopped. What cannot be sent by the deadline is counted as dropped."""
        self._deadline = deadline
        self._stopping.set()
        self._thread.join(deadline - time.monotonic())
        while self._take(0):
            pass
        if self._in_hand and not any(each.has_failed for each in self._destinations):
            log.say(
                f"{self._in_hand:,} spans are lost: their destination did not take them in time for the stop"
            )
        self._count(0, "shutdown", self._in_hand)
        self._written_off = True

    def _waited_in_vain(self) -> bool:
        return self._caller_waits and any(each.ran_out_of_patience for each in self._destinations)

    def _run(self) -> None:
        with log.contained("exporting traces"):
            stay_out_of_traces()
            try:
                meter = Meter(self._pipeline.charge)
                while not self._waited_in_vain() and self._take_a_turn(meter):
                    pass
            finally:
                for each in self._destinations:
                    each.sink.close()

    def _take_a_turn(self, meter: Meter) -> bool:
        """Sends, gathers or waits. False once there is no more that can be done."""
        now, deadline = time.monotonic(), self._deadline
        next_up = min(self._destinations, key=lambda each: each.due(deadline))
        due = next_up.due(deadline)
        if due <= now < deadline:
            next_up.attempt(deadline)
            if not self._caller_waits and not self._stopping.is_set():
                meter.settle()
        elif now < deadline and self._has_more() and self._has_room():
            self._gather(min(due, self._batch.send_at, now + _LONGEST_WAIT_SECONDS) - now)
        elif max(due, now) >= deadline:
            return False
        elif deadline == math.inf:
            self._stopping.wait(due - now)
        else:
            time.sleep(due - now)
        return True

    def _has_more(self) -> bool:
        return bool(self._batch.chunks) or not self._pipeline.traces_exhausted()

    def _has_room(self) -> bool:
        """One that is away must not starve the others, unless the caller would rather wait than lose any."""
        return (all if self._caller_waits else any)(each.is_idle for each in self._destinations)

    def _take(self, timeout: float) -> Trace | None:
        """The next trace that the sampler wants."""
        while trace := self._pipeline.next_trace(timeout):
            if self._settings.samples(trace["id"], trace["name"], trace["has_parent"]):
                with self._lock:
                    self._in_hand += sum(spans for _, spans in trace["chunks"])
                return trace
            timeout = 0
        return None

    def _gather(self, timeout: float) -> None:
        if trace := self._take(max(timeout, 0)):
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
        if time.monotonic() >= self._batch.send_at or self._pipeline.traces_exhausted():
            self._dispatch()

    def _dispatch(self) -> None:
        batch, self._batch = self._batch, _Batch()
        if not batch.chunks:
            return
        spans, exemplars, outcomes = batch.spans, batch.exemplars, []

        def settle(lost: int, reason: str) -> None:
            """Spans count as exported once every destination has them."""
            outcomes.append((lost, reason))
            if len(outcomes) == len(self._destinations):
                lost, reason = max(outcomes)
                self._count(spans - lost, reason, lost)
                for label, exemplar in () if lost else exemplars:
                    self._ledger.add_exemplar(label, exemplar)

        request = Request(self.envelope.request(batch.chunks), spans, settle)
        for each in self._destinations:
            each.add(request)

    def _count(self, exported: int, reason: str, dropped: int) -> None:
        with self._lock:
            if not self._written_off:
                self._in_hand -= exported + dropped
                self._ledger.add_exported(exported)
                self._ledger.add_dropped("spans", reason, dropped)
