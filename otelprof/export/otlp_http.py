"""OTLP over HTTP.

The stock exporter reads the standard variables and holds the connection. It has no public call that
takes bytes, and its retries draw from the job's own `random`, so we make single attempts through its
client. A contract test guards these private names.
"""

# The stock exporter would import it later, on our thread.
import requests  # noqa: F401
from opentelemetry.exporter.otlp.common import http
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

from otelprof.export.transport import Signal, Undelivered, headers_kept_secret, rejected_in

_RETRYABLE = (429, 502, 503, 504)


class Transport:
    def __init__(self, signal: Signal, timeout: float, compression: str) -> None:
        stock = OTLPSpanExporter if signal == "traces" else OTLPMetricExporter
        with headers_kept_secret():
            self._client = stock(timeout=timeout, compression=http.Compression(compression))._client
        self._timeout = timeout

    def send(self, request: bytes) -> int:
        result = self._client._submit(self._client._compress(request), self._timeout)
        status = result.status_code
        if status is None:
            # Only the type: the message of a bad header holds its value.
            lost = self._client._transport.is_connection_error(result.error)
            raise Undelivered("unreachable", type(result.error).__name__, 0 if lost else None)
        if status in _RETRYABLE:
            raise Undelivered("throttled", f"HTTP {status}", http._extract_retry_after(result) or 0)
        if not 200 <= status < 300:
            raise Undelivered("refused", f"HTTP {status}")
        return rejected_in(result.content())

    def close(self) -> None:
        self._client.shutdown()
