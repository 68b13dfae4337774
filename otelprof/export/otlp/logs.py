"""Sends log records over OTLP. A process with none to send opens no connection."""

import threading

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, ResourceLogs, ScopeLogs

from otelprof.core import log
from otelprof.core.settings import Endpoint
from otelprof.export.otlp.destination import Destination, Request
from otelprof.export.otlp.envelope import FINDINGS_SCOPE, Envelope
from otelprof.export.otlp.transport import Sink, Undelivered, Unsupported, connect
from otelprof.export.report import ExportCounts

_RETRY_SECONDS = 60


class _UntilUnsupported:
    """Many backends take only traces, and are asked once."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sink: Sink | None = None
        self._is_off = False

    def send(self, request: bytes) -> int:
        try:
            if not self._is_off:
                self._sink = self._sink or connect(self._endpoint)
                return self._sink.send(request)
        except Unsupported as refusal:
            self._is_off = True
            log.say_once(
                "logs",
                f"{self._endpoint.shown} takes no logs ({refusal}), so findings are not sent as log records. "
                "Set OTEL_LOGS_EXPORTER=none",
            )
        raise Undelivered("unsupported", "")

    def close(self) -> None:
        if self._sink:
            self._sink.close()


class LogSender:
    def __init__(self, endpoint: Endpoint | None, envelope: Envelope, counts: ExportCounts) -> None:
        self._endpoint, self._envelope, self._counts = endpoint, envelope, counts
        self._destination: Destination | None = None

    def add(self, records: list[LogRecord]) -> None:
        if self._endpoint is None or not records:
            return
        self._destination = self._destination or Destination(
            self._endpoint.shown,
            _UntilUnsupported(self._endpoint),
            _RETRY_SECONDS,
            threading.Condition(),
            "log records",
        )
        scope = ScopeLogs(scope=FINDINGS_SCOPE, log_records=records)
        logs = ResourceLogs(resource=self._envelope.resource, scope_logs=[scope])
        payload = ExportLogsServiceRequest(resource_logs=[logs]).SerializeToString()
        self._destination.trim()
        self._destination.add(Request(payload, len(payload), len(records), self._count))

    def _count(self, lost: int, reason: str) -> None:
        self._counts.add_dropped("log_records", reason, lost)

    def begin_close(self, deadline: float, persist: bool) -> None:
        if self._destination:
            self._destination.begin_close(deadline, persist)

    def close(self) -> None:
        if self._destination:
            self._destination.close()
