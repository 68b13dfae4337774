"""OTLP over gRPC, through a stub that takes encoded bytes."""

from pathlib import Path
from urllib.parse import urlsplit

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from otelprof.core.settings import Endpoint
from otelprof.export.otlp.transport import (
    Undelivered,
    Unsupported,
    certificates_of,
    headers_of,
    provided_credentials,
    rejected_in,
    with_reason,
)

_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    "logs": "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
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
    def __init__(self, endpoint: Endpoint) -> None:
        url = urlsplit(endpoint.url)
        target = url.netloc if url.scheme in ("http", "https") else endpoint.url
        compression = _COMPRESSIONS[endpoint.compression]
        if endpoint.uses_tls:
            self._channel = grpc.secure_channel(target, _credentials(endpoint), _CHANNEL, compression)
        else:
            self._channel = grpc.insecure_channel(target, _CHANNEL, compression)
        self._export = self._channel.unary_unary(_METHODS[endpoint.signal])
        self._headers = tuple(headers_of(endpoint).items())
        self._endpoint = endpoint

    def send(self, request: bytes) -> int:
        try:
            return rejected_in(self._export(request, metadata=self._headers, timeout=self._endpoint.timeout))
        except grpc.RpcError as error:
            code, delay = error.code().name, _retry_delay(dict(error.trailing_metadata() or ()))
            detail = with_reason(code, error.details() or "", self._endpoint)
            if delay is not None and (code in _RETRYABLE or code == "RESOURCE_EXHAUSTED"):
                raise Undelivered("throttled", detail, delay) from None
            if code in _RETRYABLE:
                raise Undelivered("unreachable", detail, 0) from None
            raise (Unsupported if code == "UNIMPLEMENTED" else Undelivered)("refused", detail) from None

    def close(self) -> None:
        self._channel.close()


def _credentials(endpoint: Endpoint) -> grpc.ChannelCredentials:
    certificates = certificates_of(endpoint)
    files = certificates.trusted, certificates.client_key, certificates.client
    return provided_credentials(endpoint) or grpc.ssl_channel_credentials(
        *(Path(file).read_bytes() if file else None for file in files)
    )


def _retry_delay(trailers: dict[str, bytes]) -> float | None:
    info = RetryInfo()
    details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
    return (
        float(info.retry_delay.ToTimedelta().total_seconds())
        if any(d.Unpack(info) for d in details)
        else None
    )
