"""OTLP over gRPC: single attempts on the stock exporter's channel, for the reasons in `otlp_http`."""

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

from otelprof.export.transport import Signal, Undelivered, headers_kept_secret, rejected_in

_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
_COMPRESSIONS = {
    "none": grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}
_RETRYABLE = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
# Left alone, a channel waits up to two minutes before it finds that the collector is back.
_CHANNEL = (("grpc.max_reconnect_backoff_ms", 2000),)


class Transport:
    def __init__(self, signal: Signal, timeout: float, compression: str) -> None:
        stock = OTLPSpanExporter if signal == "traces" else OTLPMetricExporter
        with headers_kept_secret():
            self._stock = stock(
                timeout=timeout,
                compression=_COMPRESSIONS[compression],
                channel_options=_CHANNEL,  # type: ignore[arg-type]
            )
        self._export = self._stock._channel.unary_unary(_METHODS[signal])  # type: ignore[attr-defined]
        self._timeout = timeout

    def send(self, request: bytes) -> int:
        try:
            return rejected_in(self._export(request, metadata=self._stock._headers, timeout=self._timeout))
        except grpc.RpcError as error:
            code, delay = error.code().name, _retry_delay(dict(error.trailing_metadata() or ()))
            if delay is not None and (code in _RETRYABLE or code == "RESOURCE_EXHAUSTED"):
                raise Undelivered("throttled", code, delay) from None
            if code in _RETRYABLE:
                raise Undelivered("unreachable", code, 0) from None
            raise Undelivered("refused", code) from None
        except ValueError:
            raise Undelivered("refused", "a header is not valid in gRPC") from None

    def close(self) -> None:
        self._stock.shutdown()


def _retry_delay(trailers: dict[str, bytes]) -> float | None:
    info = RetryInfo()
    details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
    return (
        float(info.retry_delay.ToTimedelta().total_seconds())
        if any(d.Unpack(info) for d in details)
        else None
    )
