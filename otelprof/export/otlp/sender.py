"""Gathers spans into requests, and gives each request to every destination."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span

from otelprof.core.job import Chunk
from otelprof.export.metrics import HISTOGRAMS
from otelprof.export.otlp.destination import Destination, Request
from otelprof.export.otlp.envelope import SCOPE, Envelope
from otelprof.export.otlp.transport import Sink
from otelprof.export.report import Exemplar, ExportCounts

_REQUEST_BYTES = 2**20
_LINGER_SECONDS = 0.2
_POLL_SECONDS = 0.5
# Backends do not find spans that arrive much later than this.
_RETRY_SECONDS = 300
# A recorded profile gives all its steps at once, so they count for less in a backlog.
_RECORDED_DISCOUNT = 16


@dataclass
class _Batch:
    chunks: list[bytes] = field(default_factory=list)
    size: int = 0
    weight: int = 0
    spans: int = 0
    exemplars: list[tuple[str, str, Exemplar]] = field(default_factory=list)
    send_at: float = math.inf


class _Delivery:
    """A request's spans count as exported once every destination has them."""

    def __init__(self, batch: _Batch, destinations: int, counts: ExportCounts) -> None:
        self._spans, self._exemplars = batch.spans, batch.exemplars
        self._counts = counts
        self._lock = threading.Lock()
        self._awaited = destinations
        self._worst = 0, ""

    def finish(self, lost: int, reason: str) -> None:
        with self._lock:
            self._worst = lost, reason = max(self._worst, (lost, reason))
            self._awaited -= 1
            if self._awaited:
                return
        self._counts.finish(self._spans - lost, lost, reason)
        if not lost:
            for exemplar in self._exemplars:
                self._counts.add_exemplar(*exemplar)


class Sender:
    def __init__(
        self,
        sinks: dict[str, Sink],
        envelope: Envelope,
        counts: ExportCounts,
        retry_seconds: float | None = None,
    ) -> None:
        """A caller that gives `retry_seconds` waits for room, so nothing is evicted from the backlogs."""
        self._envelope = envelope
        self._counts = counts
        self._caller_waits = retry_seconds is not None
        self._changed = threading.Condition()
        retry_seconds = _RETRY_SECONDS if retry_seconds is None else retry_seconds
        self._destinations = [
            Destination(name, sink, retry_seconds, self._changed) for name, sink in sinks.items()
        ]
        self._batch = _Batch()

    def add(self, chunk: Chunk, spans: bytes) -> None:
        if not self._destinations:
            self._counts.add_dropped("spans", "refused", chunk["spans"])
            return
        if chunk["first"] and not self._caller_waits:
            for each in self._destinations:
                each.trim()
        if self._batch.size + len(spans) > _REQUEST_BYTES:
            self._dispatch()
        self._counts.add_pending(chunk["spans"])
        batch = self._batch
        batch.send_at = min(batch.send_at, time.monotonic() + _LINGER_SECONDS)
        batch.chunks.append(spans)
        batch.size += len(spans)
        batch.weight += len(spans) // (_RECORDED_DISCOUNT if chunk["recorded"] else 1)
        batch.spans += chunk["spans"]
        if chunk["exemplar"]:
            label, duration, end, slow, *token_times = chunk["exemplar"]
            trace_id = int(chunk["trace_id"], 16)
            batch.exemplars += [
                (histogram.name, label, Exemplar(trace_id, value, end, slow))
                for histogram, value in zip(HISTOGRAMS, (duration, *token_times), strict=True)
                if value is not None
            ]

    def add_own(self, spans: list[Span], scope: InstrumentationScope) -> None:
        """Spans that the exporter has made."""
        if self._destinations and spans:
            self._dispatch()
            encoded = ScopeSpans(spans=spans).SerializeToString()
            self._counts.add_pending(len(spans))
            self._batch = _Batch([encoded], len(encoded), len(encoded), len(spans))
            self._dispatch(scope)

    def send_what_is_due(self) -> None:
        if time.monotonic() >= self._batch.send_at:
            self._dispatch()

    def wait_for_room(self) -> bool:
        """False if a destination has been retried for too long."""
        return self._wait_until(lambda each: not each.has_backlog)

    def wait_until_sent(self) -> bool:
        self._dispatch()
        return self._wait_until(lambda each: each.is_idle)

    def _wait_until(self, holds: Callable[[Destination], bool]) -> bool:
        with self._changed:
            while not any(each.has_given_up for each in self._destinations):
                if all(map(holds, self._destinations)):
                    return True
                self._changed.wait(_POLL_SECONDS)
        return False

    def close(self, deadline: float, persist: bool) -> None:
        """What cannot be sent by the deadline is counted as dropped."""
        self._dispatch()
        for each in self._destinations:
            each.begin_close(deadline, persist)
        for each in self._destinations:
            each.close()

    def _dispatch(self, scope: InstrumentationScope = SCOPE) -> None:
        batch, self._batch = self._batch, _Batch()
        if batch.chunks:
            delivery = _Delivery(batch, len(self._destinations), self._counts)
            request = Request(
                self._envelope.request(batch.chunks, scope), batch.weight, batch.spans, delivery.finish
            )
            for each in self._destinations:
                each.add(request)
